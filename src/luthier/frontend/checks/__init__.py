"""Checks of a node that come before its converter."""
