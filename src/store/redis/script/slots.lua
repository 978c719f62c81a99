
-- Concurrency. Each instance has a lease on the slots that it holds, which lapses if it dies.
function kinds.slots()
  local TAG, HEAD, HEAD_SIZE, LEASE, LEASE_SIZE = 115, '<BI7', 8, '<I7I7I7', 21
  -- A request takes one slot, whatever it costs.
  local slots = { units = 1 }

  function slots.read(limit, state, value)
    state.kept, state.latest, state.own, state.others, state.leases = 0, 0, 0, 0, {}
    if not value then
      return
    elseif value:byte() ~= TAG or #value % LEASE_SIZE ~= HEAD_SIZE then
      damaged(limit.field)
    end
    state.kept = select(2, unpack_struct(HEAD, value))
    for offset = HEAD_SIZE + 1, #value, LEASE_SIZE do
      local instance, count, lapses_at = unpack_struct(LEASE, value, offset)
      if lapses_at > real_time and instance == call.instance then
        state.own = count
      elseif lapses_at > real_time then
        state.others = state.others + count
        table.insert(state.leases, value:sub(offset, offset + LEASE_SIZE - 1))
      end
    end
  end

  function slots.write(_, state)
    local own = state.own > 0 and pack(LEASE, call.instance, state.own, real_time + call.lease)
    return pack(HEAD, TAG, state.kept) .. table.concat(state.leases) .. (own or '')
  end

  function slots.room(limit, state)
    return limit.limit - state.own - state.others
  end

  function slots.commit(_, state, _, count)
    state.own, state.expires_at = state.own + count, now + call.lease
  end

  function slots.report(_, state)
    return state.own + state.others, 0, 0
  end

  return slots
end
