"""Rollouts from request to result: text, scheduling, the channel to volunteers, audits and the HTTP API."""
