"""One module a gate. Each turns events into findings; `core.evaluate` ranks them."""
