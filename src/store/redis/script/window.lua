
-- The sliding window. The state holds the open batch and where the log of closed ones begins and
-- ends. The log is in chunks, each a field, so that no question copies much of it. A chunk has the
-- time and the running total at its start, and then for each batch the time since the last and
-- its units.
function kinds.window()
  local TAG, HEAD, HEAD_SIZE, LOG, LOG_SIZE = 119, '<BI7I7I7I7I7', 36, '<I7I7I7I7I7I7I7', 49
  local CHUNK, CHUNK_START, CHUNK_FULL, MAX_CHUNKS = '<I7I7', 14, 490, 1000
  local window = {}

  local function chunk_field(limit, number)
    return limit.field .. '#' .. number
  end

  local function read_chunk(limit, number)
    local chunk = get(chunk_field(limit, number))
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
    put(chunk_field(limit, state.last), chunk .. cmsgpack.pack(at - state.newest, units))
    state.newest, state.closed = at, state.closed + units
  end

  -- The units in use, once the batches that have left the window are forgotten.
  local function used(limit, state, at)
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
    return state.latest > horizon and state.closed + state.units or 0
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
    state.closed, state.base, state.first, state.last = 0, 0, 1, 0
    if not value then
      state.kept, state.reset_at, state.latest, state.units, state.span = 0, 0, 0, 0, 0
      tag = TAG
    elseif #value == HEAD_SIZE or #value == HEAD_SIZE + LOG_SIZE then
      tag, state.kept, state.reset_at, state.latest, state.units, state.span =
        unpack_struct(HEAD, value)
      if #value > HEAD_SIZE then
        state.closed, state.base, state.first, state.last, state.oldest, state.oldest_units,
          state.newest = unpack_struct(LOG, value, HEAD_SIZE + 1)
      end
    end
    if tag ~= TAG or state.last - state.first > MAX_CHUNKS then
      damaged(limit.field)
    end
    state.first_stored = state.first
  end

  function window.write(limit, state)
    local head = pack(HEAD, TAG, state.kept, state.reset_at, state.latest, state.units, state.span)
    for number = state.first_stored, state.closed > 0 and state.first - 1 or state.last do
      put(chunk_field(limit, number), false)
    end
    if state.closed == 0 then
      return head
    end
    return head .. pack(LOG, state.closed, state.base, state.first, state.last, state.oldest,
      state.oldest_units, state.newest)
  end

  function window.fits(limit, state, at, cost)
    return used(limit, state, at) + cost <= limit.limit and limit.limit > 0
  end

  function window.commit(limit, state, at, cost)
    local span = at - state.latest + state.span
    local is_open = state.units > 0 and at - state.latest < limit.length
    if is_open and span < limit.slack then
      state.latest, state.units, state.span = at, min(state.units + cost, MAX_USED), span
      return
    end
    used(limit, state, at)
    if is_open then
      close_batch(limit, state)
    end
    state.latest, state.units, state.span = at, min(cost, MAX_USED), 0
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
    put(chunk_field(limit, number), chunk:sub(1, CHUNK_START) .. cmsgpack.pack(unpack(batches)))
    for later = number + 1, state.last do
      chunk = read_chunk(limit, later)
      local start, before = unpack_struct(CHUNK, chunk)
      local heading = pack(CHUNK, start, (before - units) % EXACT)
      put(chunk_field(limit, later), heading .. chunk:sub(CHUNK_START + 1))
    end
    state.closed = state.closed - units
    if charged_at == state.oldest then
      state.oldest_units = charged - units
    end
  end

  function window.reset(_, state)
    clear_log(state)
    state.reset_at, state.latest, state.units, state.span = now, 0, 0, 0
  end

  function window.expires_at(limit, state)
    return state.latest + limit.length
  end

  -- The units in use, when one more is free, and when `cost` fits.
  function window.report(limit, state, at, cost)
    local units = used(limit, state, at)
    local excess = units - limit.limit
    local rises_at = units > 0 and time_unit_leaves(limit, state, max(excess, 0) + 1) or 0
    local must_wait = excess + cost > 0 and cost <= limit.limit
    return units, rises_at, must_wait and time_unit_leaves(limit, state, excess + cost) or 0
  end

  window.used = used
  return window
end
