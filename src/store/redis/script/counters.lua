
-- The kinds whose state is a few numbers: fixed windows, and a lockout's history.

-- A kind that reads and writes three numbers by these names.
local function record(tag, first, second, third)
  local FORMAT, SIZE = '<BI7I7I7I7', 29
  local kind = {}

  function kind.read(limit, state, value)
    local found
    state.latest = 0
    if not value then
      state.kept, state[first], state[second], state[third] = 0, 0, 0, 0
      return
    elseif #value == SIZE then
      found, state.kept, state[first], state[second], state[third] = unpack_struct(FORMAT, value)
    end
    if found ~= tag then
      damaged(limit.field)
    end
  end

  function kind.write(_, state)
    return pack(FORMAT, tag, state.kept, state[first], state[second], state[third])
  end

  function kind.report(_, state)
    return state[first], state[second], state[third]
  end

  return kind
end

function kinds.fixed()
  local fixed = record(102, 'latest', 'used', 'reset_at')

  function fixed.room(limit, state, at)
    state.used_now = at - state.latest < limit.length and state.used or 0
    return limit.limit > 0 and limit.limit - state.used_now or -1
  end

  function fixed.commit(limit, state, at, cost)
    local used = state.used_now + cost
    if state.used_now == 0 then
      state.latest = at
    end
    state.used, state.expires_at = used < MAX_USED and used or MAX_USED, state.latest + limit.length
  end

  function fixed.refund(_, state, _, units, stamp)
    if stamp >= state.latest then
      state.used = max(state.used - units, 0)
    end
  end

  function fixed.step_back(limit, state)
    state.latest, state.expires_at = now, now + limit.length
  end

  function fixed.reset(_, state)
    state.reset_at, state.latest, state.used = now, 0, 0
  end

  return fixed
end

function kinds.locks()
  return record(108, 'locked_until', 'counted_from', 'offences')
end
