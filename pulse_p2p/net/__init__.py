"""Drives the protocol over hivemind on uvloop. Nothing else imports hivemind."""
