# The steps of `Keeper.sweep`.

# Records before cells: a message is put into its cell before its writer's record goes.
cdef visit_named(Keeper keeper, list pages):
    cdef uint32_t page, record
    cdef uint64_t word
    keeper.visit += 1
    keeper.has_queues_in_items = False
    for page in pages:
        for record in range(page * PAGE_RECORDS, (page + 1) * PAGE_RECORDS):
            word = load(&keeper.t.records[record])
            if kind_of(word) != ERASED:
                keeper.visits[word & BLOCK_MASK] = keeper.visit
    for block in keeper.named:
        keeper.visits[<uint32_t>block] = keeper.visit
    for block in keeper.live_containers():
        visit_contents(keeper, block, keeper.keys[<uint32_t>block >> 6])


cdef visit_contents(Keeper keeper, uint32_t index, uint32_t key):
    cdef uint64_t i, cell
    cdef uint32_t block
    cdef QueueHeader* queue = <QueueHeader*>keeper.containers.find(index, key, QUEUE)
    cdef Message* message = NULL if queue else <Message*>keeper.containers.find(index, key, MESSAGE)
    for i in range(checked_size(queue, key) if queue else 0):
        cell = load(&cells_of(queue)[i])
        if cell & FILLED:
            keeper.visits[message_of(cell)] = keeper.visit
    if queue and (cell := load(&queue.dead_letter)):
        keeper.visits[cell & BLOCK_MASK] = keeper.visit
    for i in range(checked_list(message, key) if message else 0):
        block = load(&entries_of(message)[i].index) & BLOCK_MASK
        keeper.visits[block] = keeper.visit
        keeper.has_queues_in_items |= keeper.keys[block >> 6] >> 8 == keeper.message_pool and is_queue(keeper, block)


cdef list mark_unvisited(Keeper keeper):
    cdef uint32_t index
    cdef uint64_t word
    cdef list suspects = []
    for index in range(keeper.shelves_used * 64):
        if not keeper.exists(index):
            continue
        word = load(&keeper.t.blocks[index].word)
        if count_of(word) == 0:
            set_hint(keeper.t, index, keeper.keys[index >> 6])
        elif keeper.visits[index] != keeper.visit and cas(&keeper.t.blocks[index].word, word, word | MARK):
            suspects.append(index)
    return suspects


cdef uint64_t free_marked(Keeper keeper, list suspects) except? 0:
    cdef uint32_t index
    cdef uint64_t word, size, freed = 0
    cdef bytes contents
    for index in suspects:
        word = load(&keeper.t.blocks[index].word)
        if not word & MARK or keeper.visits[index] == keeper.visit:
            continue
        contents = contents_of(keeper, index)  # first: a free block can be written anew at once
        size = keeper.extent_at(index)
        if cas(&keeper.t.blocks[index].word, word, word & ~(<uint64_t>(MARK | COUNT_MASK))):
            announce_free(keeper.t, index, keeper.keys[index >> 6])
            keeper.surplus += count_of(word)
            freed += size
            freed += subtract_listed(keeper.t, <Entry*><char*>contents, len(contents) // sizeof(Entry))
    return freed


# The entries for the blocks that a message or a queue names. They can change while somebody holds it.
cdef bytes contents_of(Keeper keeper, uint32_t index):
    cdef uint32_t key = keeper.keys[index >> 6]
    cdef uint64_t i, cell
    cdef Entry entry
    cdef list entries = []
    if message := <Message*>keeper.containers.find(index, key, MESSAGE):
        return (<char*>entries_of(message))[:checked_list(message, key) * sizeof(Entry)]
    cdef QueueHeader* queue = <QueueHeader*>keeper.containers.find(index, key, QUEUE)
    for i in range(checked_size(queue, key) if queue else 0):
        cell = load(&cells_of(queue)[i])
        if cell & FILLED:
            entry = Entry(message_of(cell), keeper.generation_at(message_of(cell)))
            entries.append((<char*>&entry)[:sizeof(Entry)])
    if queue and (cell := load(&queue.dead_letter)):
        entry = Entry(cell & BLOCK_MASK, cell >> KIND_SHIFT)
        entries.append((<char*>&entry)[:sizeof(Entry)])
    return b"".join(entries)
