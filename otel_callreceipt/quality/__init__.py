"""Transcript scores. They stand beside the gates and never change a gate or a verdict."""
