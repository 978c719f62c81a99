-- Each instance has a lease on the slots or units that it holds, which lapses if it dies.
--
-- A kind with leases also has `hold`, which sets how many this instance holds.
local function lease_format()
  local LEASE, SIZE = '<I7I7I7', 21

  -- Reads those that follow the first `start` bytes of `value`, and returns what the lapsed ones held.
  local function read(limit, state, value, start)
    local lapsed = 0
    state.own, state.others, state.leases = 0, 0, ''
    if (#value - start) % SIZE ~= 0 then
      damaged(limit.field)
    end
    for offset = start + 1, #value, SIZE do
      local instance, count, lapses_at = unpack_struct(LEASE, value, offset)
      if lapses_at <= real_time then
        lapsed = lapsed + count
      elseif instance == call.instance then
        state.own = count
      else
        state.others, state.leases = state.others + count, state.leases .. value:sub(offset, offset + SIZE - 1)
      end
    end
    return lapsed
  end

  local function write(state)
    local own = state.own > 0 and pack(LEASE, call.instance, state.own, real_time + call.lease)
    return state.leases .. (own or '')
  end

  return read, write
end

function kinds.slots()
  local TAG, HEAD, HEAD_SIZE = 115, '<BI7', 8
  local read_leases, write_leases = lease_format()
  -- A request takes one slot, whatever it costs.
  local slots = { units = 1 }

  function slots.read(limit, state, value)
    value = value or pack(HEAD, TAG, 0)
    if value:byte() ~= TAG or #value < HEAD_SIZE then
      damaged(limit.field)
    end
    state.kept, state.latest = select(2, unpack_struct(HEAD, value)), 0
    read_leases(limit, state, value, HEAD_SIZE)
  end

  function slots.write(_, state)
    return pack(HEAD, TAG, state.kept) .. write_leases(state)
  end

  function slots.room(limit, state)
    return limit.limit - state.own - state.others
  end

  function slots.hold(_, state, count)
    state.own, state.expires_at = count, now + call.lease
  end

  function slots.commit(limit, state, _, count)
    slots.hold(limit, state, state.own + count)
  end

  function slots.report(_, state)
    return state.own + state.others, 0, 0
  end

  return slots
end

