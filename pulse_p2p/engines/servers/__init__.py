"""Engines that run as servers in processes of their own: vLLM and SGLang."""
