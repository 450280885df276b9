"""The one private name of JAX that we use. Importing this imports JAX, and probes it."""

from typing import Any

checkify_rules: dict[Any, Any] | None
try:  # There is no public way to give a primitive a rule.
    from jax._src.checkify import error_checks as checkify_rules
except ImportError:
    checkify_rules = None
