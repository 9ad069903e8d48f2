"""Adapters for training frameworks. Each imports its framework, and nothing else imports them.

`transformers.py`, `accelerate.py` and `lightning.py` are public. The `trainer_*.py` modules are the
parts of the first, and `accelerators.py` is what it shares with the second.
"""
