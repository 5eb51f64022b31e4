"""A transform that adds a vector, and drops one clip."""


def embed(sample):
    if sample["key"] != "drop":
        return sample | {"vector": sample["video"].float().mean((0, 2, 3))}
    return None
