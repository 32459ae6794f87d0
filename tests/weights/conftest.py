"""url    A store that this process serves.
join   join(**options) is the directory of a new node of this process, on `link`.
"""

import pytest

import towline


@pytest.fixture
def url(link):
    with towline.serve_store() as store:
        yield store.url


@pytest.fixture
def join(url, request):
    with towline.open_store(url, timeout=60) as store:
        new_node = request.getfixturevalue("new_node")  # So that its nodes close first.
        yield lambda lease=60.0, **options: new_node(**options).join(store, lease=lease)
