
-- The sliding window. The state holds the open batch and where the log of closed ones begins and
-- ends. The log is in chunks, each a field, so that no question copies much of it. A chunk has the
-- time and the running total at its start, and then for each batch the time since the last and
-- its units.
function kinds.window()
  local TAG, SHORT, SHORT_SIZE = 119, '<BI7I7I7I7I7', 36
  local LONG, LONG_SIZE = '<BI7I7I7I7I7I7I7I7I7I7I7I7', 85
  local CHUNK, CHUNK_START, CHUNK_FULL, MAX_CHUNKS = '<I7I7', 14, 490, 1000
  local window = {}

  -- The first ones are remembered, since Lua is slow to turn a number into text.
  local function chunk_field(limit, number)
    local field = limit[number] or string.format('%s#%d', limit.field, number)
    if number <= 64 then
      limit[number] = field
    end
    return field
  end

  local function read_chunk(limit, number)
    local chunk = get(limit.hash, chunk_field(limit, number))
    if not chunk or #chunk <= CHUNK_START then
      damaged(chunk_field(limit, number))
    end
    return chunk
  end

  local function batches_of(chunk)
    return { cmsgpack.unpack(chunk:sub(CHUNK_START + 1)) }
  end

  local function scan(limit, state, number, not_before, nth)
    local chunk = read_chunk(limit, number)
    local at, before = unpack_struct(CHUNK, chunk)
    before = number == state.first and 0 or (before - state.base) % EXACT
    local batches, oldest = batches_of(chunk), state.oldest
    for index = 2, #batches, 2 do
      at = at + batches[index - 1]
      if at >= oldest then
        local units = batches[index]
        if at >= not_before and before + units >= nth then
          return at, units, before, number, index
        end
        before = before + units
      end
    end
  end

  -- The first closed batch that is `not_before` a time and that reaches the `nth` unit: its time,
  -- its units, the units before it, its chunk and its place there.
  local function find(limit, state, not_before, nth)
    local at, units, before, number, index = scan(limit, state, state.first, not_before, nth)
    local low, high = state.first + 1, state.last
    if at or low > high then
      return at, units, before, number, index
    end
    while low < high do
      local middle = floor((low + high + 1) / 2)
      local start, total = unpack_struct(CHUNK, read_chunk(limit, middle))
      if start >= not_before and (total - state.base) % EXACT >= nth then
        high = middle - 1
      else
        low = middle
      end
    end
    return scan(limit, state, low, not_before, nth)
  end

  local function clear_log(state)
    state.closed, state.first = 0, state.last + 1
  end

  local function close_batch(limit, state)
    local at, units = state.latest, min(state.units, EXACT - 1 - state.closed)
    local chunk
    if state.closed > 0 then
      chunk = read_chunk(limit, state.last)
    else
      clear_log(state)
      state.oldest, state.oldest_units, state.newest = at, units, at
    end
    if not chunk or #chunk >= CHUNK_FULL then
      chunk = pack(CHUNK, state.newest, (state.base + state.closed) % EXACT)
      state.last = state.last + 1
    end
    put(limit.hash, chunk_field(limit, state.last), chunk .. cmsgpack.pack(at - state.newest, units))
    state.newest, state.closed = at, state.closed + units
  end

  -- Also forgets the batches that have left the window.
  function window.room(limit, state, at)
    local horizon = at - limit.length
    if state.closed > 0 and state.oldest <= horizon then
      local oldest, units, before, number
      if state.newest > horizon then
        oldest, units, before, number = find(limit, state, horizon + 1, 1)
      end
      if oldest then
        state.oldest, state.oldest_units, state.first = oldest, units, number
        state.base, state.closed = (state.base + before) % EXACT, state.closed - before
      else
        clear_log(state)
      end
    end
    if state.latest <= horizon then
      state.units = 0
    end
    return limit.limit > 0 and limit.limit - state.closed - state.units or -1
  end

  local function time_unit_leaves(limit, state, nth)
    if nth > state.closed then
      return state.latest + limit.length
    end
    local at = nth <= state.oldest_units and state.oldest or find(limit, state, 0, nth)
    return (at or state.latest) + limit.length
  end

  function window.read(limit, state, value)
    local tag
    if value and #value == LONG_SIZE then
      tag, state.kept, state.reset_at, state.latest, state.units, state.span, state.closed,
        state.base, state.first, state.last, state.oldest, state.oldest_units, state.newest =
        unpack_struct(LONG, value)
    elseif not value or #value == SHORT_SIZE then
      tag, state.kept, state.reset_at, state.latest, state.units, state.span =
        unpack_struct(SHORT, value or pack(SHORT, TAG, 0, 0, 0, 0, 0))
      state.closed, state.base, state.first, state.last = 0, 0, 1, 0
    end
    if tag ~= TAG or state.last - state.first > MAX_CHUNKS or state.first > EXACT then
      damaged(limit.field)
    end
    state.first_stored = state.first
  end

  function window.write(limit, state)
    for number = state.first_stored, state.closed > 0 and state.first - 1 or state.last do
      put(limit.hash, chunk_field(limit, number), false)
    end
    if state.closed == 0 then
      return pack(SHORT, TAG, state.kept, state.reset_at, state.latest, state.units, state.span)
    end
    return pack(LONG, TAG, state.kept, state.reset_at, state.latest, state.units, state.span,
      state.closed, state.base, state.first, state.last, state.oldest, state.oldest_units,
      state.newest)
  end

  function window.commit(limit, state, at, cost)
    local span, units = at - state.latest + state.span, state.units + cost
    if span >= limit.slack or state.units == 0 then
      if state.units > 0 then
        close_batch(limit, state)
      end
      span, units = 0, cost
    end
    state.latest, state.units, state.span = at, units < MAX_USED and units or MAX_USED, span
    state.expires_at = at + limit.length
  end

  function window.refund(limit, state, at, units, stamp)
    if at - stamp >= limit.length then
      return
    elseif stamp + state.span >= state.latest then
      state.units = max(state.units - units, 0)
      return
    elseif state.closed == 0 then
      return
    end
    local charged_at, charged, _, number, index = find(limit, state, stamp, 1)
    if not charged_at or charged_at >= stamp + limit.slack then
      return
    end
    units = min(units, charged)
    local chunk = read_chunk(limit, number)
    local batches = batches_of(chunk)
    batches[index] = charged - units
    put(limit.hash, chunk_field(limit, number), chunk:sub(1, CHUNK_START) .. cmsgpack.pack(unpack(batches)))
    for later = number + 1, state.last do
      chunk = read_chunk(limit, later)
      local start, before = unpack_struct(CHUNK, chunk)
      local heading = pack(CHUNK, start, (before - units) % EXACT)
      put(limit.hash, chunk_field(limit, later), heading .. chunk:sub(CHUNK_START + 1))
    end
    state.closed = state.closed - units
    if charged_at == state.oldest then
      state.oldest_units = charged - units
    end
  end

  function window.step_back(limit, state)
    window.room(limit, state, state.latest)
    local units = min(state.closed + state.units, MAX_USED)
    clear_log(state)
    state.latest, state.units, state.span, state.expires_at = now, units, 0, now + limit.length
  end

  function window.reset(_, state)
    clear_log(state)
    state.reset_at, state.latest, state.units, state.span = now, 0, 0, 0
  end

  -- The units in use, when one more is free, and when `cost` fits. `room` must have been asked.
  function window.report(limit, state, cost)
    local used = state.closed + state.units
    local excess = used - limit.limit
    local rises_at = used > 0 and time_unit_leaves(limit, state, excess > 0 and excess + 1 or 1) or 0
    local must_wait = excess + cost > 0 and cost <= limit.limit
    return used, rises_at, must_wait and time_unit_leaves(limit, state, excess + cost) or 0
  end

  return window
end
