"""These passes divide a fusion among devices and streams, before it is segmented.

`parts.py` knows how each op can be computed in parts, and `propagation.py` chooses a strategy for every op.
`sharding.py` uses both to rewrite a fusion for one rank of a device mesh, and `chunking.py` uses them to build loops
whose iterations run on separate streams.
"""
