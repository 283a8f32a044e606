# Follows what queues hold, to find those that nobody can use: in circles, which counts never free, and in old pickles.

# Follows the contents of each block that it has not met yet. `parked` has the dead letters that wait for each queue.
# It stops at a block of one of the `pools`, and returns whether it has.
cdef bint trace(Keeper keeper, list blocks, dict parked, pools=None) except -1:
    cdef uint32_t block
    while blocks:
        block = blocks.pop()
        if keeper.exists(block) and keeper.visits[block] != keeper.visit:
            keeper.visits[block] = keeper.visit
            if keeper.keys[block >> 6] >> 8 == keeper.message_pool:
                blocks += blocks_named_by(keeper, block)
                blocks += parked.get(block, ())
            elif pools is not None and keeper.keys[block >> 6] >> 8 in pools:
                return True
    return False


cdef list blocks_named_by(Keeper keeper, uint32_t index):
    cdef bytes contents = contents_of(keeper, index)
    cdef size_t i
    return [(<Entry*><char*>contents)[i].index & BLOCK_MASK for i in range(len(contents) // sizeof(Entry))]


cdef trace_roots(Keeper keeper, list pages, dict parked):
    cdef uint32_t page, record
    cdef uint64_t word
    cdef dict names = keeper.named.copy()
    for messages in parked.values():
        for message in messages:
            names[message] -= 1
    cdef list roots = [block for block, count in names.items() if count]
    for page in pages:
        for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
            word = load(&keeper.t.records[record])
            if kind_of(word) != ERASED:
                roots.append(word & BLOCK_MASK)
    keeper.visit += 1
    trace(keeper, roots, parked)


# As in the sweep, a first look picks the suspects, and they are marked before the look that counts. A reference can move
# while we look, and only the count of the block that it names shows that. So whatever is not a suspect, or has lost its
# mark, counts as reachable, and so does all that it holds.
cdef list queues_in_circles(Keeper keeper, list pages, dict parked):
    cdef uint32_t index
    cdef uint64_t word
    cdef dict marked = {}
    cdef list reached
    trace_roots(keeper, pages, parked)
    for index in keeper.live_containers():
        word = load(&keeper.t.blocks[index].word)
        if keeper.visits[index] != keeper.visit and is_live(word):
            if cas(&keeper.t.blocks[index].word, word, word | MARK):
                marked[index] = word | MARK
    if not marked:
        return []
    trace_roots(keeper, pages, parked)
    reached = [index for index in keeper.live_containers() if index not in marked]
    while True:
        trace(keeper, reached, parked)
        marked = {index: word for index, word in marked.items() if keeper.visits[index] != keeper.visit}
        reached = [index for index, word in marked.items() if load(&keeper.t.blocks[index].word) != word]
        if not reached:
            return [(index, generation_of(word)) for index, word in marked.items() if is_queue(keeper, index)]


cdef inline bint is_queue(Keeper keeper, uint32_t index) noexcept:
    return load(&keeper.t.blocks[index].tag) == keeper.generation_at(index) << 2 | QUEUE


cdef bint reaches(Keeper keeper, uint32_t index, pools) except -1:
    keeper.visit += 1
    return trace(keeper, [index], {}, pools)


cdef int64_t void_queue_tickets(Keeper keeper, list pages, pools) except -1:
    cdef uint32_t page, record, block
    cdef uint64_t word, voided = 0
    cdef dict tickets = {}
    for page in pages:
        for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
            word = load(&keeper.t.records[record])
            if kind_of(word) == TICKET and keeper.exists(word & BLOCK_MASK) and is_queue(keeper, word & BLOCK_MASK):
                tickets.setdefault(word & BLOCK_MASK, []).append((record, word))
    for block, found in tickets.items():
        if count_of(load(&keeper.t.blocks[block].word)) <= len(found) and reaches(keeper, block, pools):
            for record, word in found:
                voided += cas(&keeper.t.records[record], word, erased(word))
    keeper.surplus -= voided
    return voided
