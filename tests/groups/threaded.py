"""Groups whose ranks are all in this process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import towline


def form(size, store=None, **options):
    store = store or towline.open_store("memory://")
    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(lambda r: towline.Group(store, r, size, **options), range(size)))


def each(groups, start):
    return towline.gather([start(group) for group in groups]).wait()


def sums(groups):
    data = np.arange(len(groups))[:, None].copy()
    each(groups, lambda group: group.allreduce(data[group.rank]))
    return data.ravel().tolist()
