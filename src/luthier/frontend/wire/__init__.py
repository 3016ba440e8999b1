"""Protobuf's wire format, for what its own parser would do with too many copies."""
