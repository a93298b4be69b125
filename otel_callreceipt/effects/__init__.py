"""Side effects that are safe to repeat: `@effect`, operation ids and the ledger."""
