# The native half of `Chain`: a queue whose cells hold queues, which are looked at and never taken.

@cython.no_gc_clear
cdef class Chain(Channel):
    def _links(self):
        """The queues, oldest first, each with its cell. Two scans must agree, or one could miss an older queue."""
        cdef uint64_t i, cell, sequence
        cdef list links, cells, before = None
        self.check()
        while True:
            cells = []
            for i in range(self.size):
                cell = load(&cells_of(self.queue)[i])
                if cell != EMPTY:
                    cells.append((i, cell))
            if cells == before:
                return [link[1:] for link in sorted(links, key=operator.itemgetter(0), reverse=True)]
            before, links, sequence = cells, [], load(&self.queue.sequence)
            for i, cell in cells:  # if a cell is the same afterwards, it held that generation throughout
                generation = generation_of(load(&self.session.t.blocks[message_of(cell)].word))
                reference = self.session.acquire(message_of(cell), generation)
                links.append((age_of(cell, sequence), reference, i, cell))

    def _append(self, Reference queue):
        return put(self.session.t, self.queue, self.size, queue.ref.block, queue.ref.generation)

    def _unlink_if_drained(self, Channel link, uint64_t index, uint64_t cell):
        if load(&link.queue.state) == OPEN or not seal(link.queue, link.size):
            return False
        acknowledge(self.session.t, self.queue, index, cell)
        return True
