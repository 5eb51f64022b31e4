"""`run`: a Ray Data actor pool that writes shards."""
