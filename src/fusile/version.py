"""Holds Fusile's version, which goes into the package's metadata and the cache's keys."""

VERSION = "0.2.0"
