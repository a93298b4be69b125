"""Limits suggested from real calls, and what they would do to those calls."""
