from contextlib import nullcontext


def hlo_debug(**_):
    return nullcontext()
