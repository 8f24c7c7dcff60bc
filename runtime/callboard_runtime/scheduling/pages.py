"""Page ids, their reference counts and the prefix index."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Hands out the page ids `first` to `first + size - 1`.

    A page is free, held, or evictable: held by nobody, yet still in the index. Ids that were used
    before go out first, so that memory is committed only as it is needed.
    """

    def __init__(self, size: int, first: int = 0) -> None:
        self.size = size
        self._untouched = range(first, first + size)
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self.references: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self.references)

    @property
    def evictable(self) -> int:
        return len(self._evictable)

    @property
    def free(self) -> int:
        return len(self._free) + len(self._untouched)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._untouched:
            page, self._untouched = self._untouched[0], self._untouched[1:]
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self.references[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self.references[page] = self.references.get(page, 0) + 1

    def release(self, pages: Iterable[int]) -> None:
        # Last page first: a prefix is useless without its start, so its end is evicted sooner.
        for page in reversed(list(pages)):
            self.references[page] -= 1
            if not self.references[page]:
                del self.references[page]
                if page in self._key_of:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

    def is_writable(self, page: int) -> bool:
        return self.references[page] == 1 and page not in self._key_of

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def index(self, key: bytes, page: int) -> None:
        """Let later sequences find a full, computed page. The first page for a key stays."""
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key] = page
            self._key_of[page] = key
