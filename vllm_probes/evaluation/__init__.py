"""Measures a policy on examples, and explains its decisions."""
