"""Checks against the released source of vLLM and SGLang. `scripts/check-engines.sh` runs them."""
