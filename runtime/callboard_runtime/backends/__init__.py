"""The operations of `models.ops`, and a runner for them, once for each kind of device."""
