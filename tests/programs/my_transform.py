"""A user's transform, to be copied to a working folder."""


def add_answer(sample):
    return sample | {"answer": 42}
