
-- The kinds whose state is a few numbers: fixed windows, caps, credits, and a lockout's history.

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

  function fixed.reset(_, state)
    state.reset_at, state.latest, state.used = now, 0, 0
  end

  return fixed
end

function kinds.cap()
  local cap = record(99, 'since', 'used', 'ends_at')

  function cap.room(limit, state)
    return limit.limit > 0 and limit.limit - (date < state.ends_at and state.used or 0) or -1
  end

  -- The caller gives the ends of the two periods after a date that it expects to be just past.
  function cap.commit(limit, state, _, cost)
    if date >= state.ends_at then
      if date < limit.from or date >= limit.second_end then
        error("the server's clock has jumped", 0)
      end
      local ends_at = date < limit.first_end and limit.first_end or limit.second_end
      state.since, state.used, state.ends_at = state.ends_at, 0, ends_at
    end
    state.used = min(state.used + cost, MAX_USED)
    state.expires_at = now + state.ends_at + limit.memory - date
  end

  function cap.refund(_, state, _, units, _, stamp_date)
    if stamp_date >= state.since then
      state.used = max(state.used - units, 0)
    end
  end

  function cap.reset(_, state)
    state.since, state.used = date, 0
  end

  return cap
end

function kinds.credits()
  local credits = record(112, 'granted', 'spent', 'top_ups')

  local function set(state, granted, spent)
    state.granted, state.spent = granted, spent
    state.expires_at = granted + spent + state.top_ups > 0 and FOREVER or 0
  end

  function credits.room(_, state)
    return state.granted - state.spent
  end

  function credits.commit(_, state, _, cost)
    set(state, state.granted, min(state.spent + cost, MAX_USED))
  end

  function credits.refund(_, state, _, units)
    local spent = state.spent - units
    set(state, min(state.granted + max(-spent, 0), MAX_COUNT), max(spent, 0))
  end

  function credits.top_up(state, amount)
    local balance = state.granted - state.spent + amount
    if balance > MAX_COUNT then
      return false
    end
    state.top_ups = state.top_ups + 1
    set(state, max(balance, 0), max(-balance, 0))
    return true
  end

  return credits
end

function kinds.locks()
  return record(108, 'locked_until', 'counted_from', 'offences')
end
