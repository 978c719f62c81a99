
-- The token bucket. The debt is whole tokens and parts of one, since as parts alone it could pass 2^53.
function kinds.bucket()
  local TAG, FORMAT, SIZE = 98, '<BI7I7I7I7I7', 36
  local bucket = {}

  -- The tokens and parts that `time` refills. It is exact for as many as can be owed.
  local function refill(limit, time)
    local size, rate = limit.parts_per_token, limit.parts_per_micro
    local parts = time * rate
    if parts < EXACT then
      local rest = parts % size
      return (parts - rest) / size, rest
    elseif parts / size > EXACT * 1.5 then
      return FOREVER, 0
    end
    -- Long multiplication, by one bit of the time at a step.
    local tokens, step_tokens, step_parts = 0, floor(rate / size), rate % size
    parts = 0
    while time > 0 do
      if time % 2 == 1 then
        tokens, parts = tokens + step_tokens, parts + step_parts
        if parts >= size then
          tokens, parts = tokens + 1, parts - size
        end
      end
      time, step_tokens, step_parts = floor(time / 2), step_tokens * 2, step_parts * 2
      if step_parts >= size then
        step_tokens, step_parts = step_tokens + 1, step_parts - size
      end
    end
    return tokens, parts
  end

  -- One amount less another, or nothing.
  local function less(limit, tokens, parts, other_tokens, other_parts)
    tokens, parts = tokens - other_tokens, parts - other_parts
    if parts < 0 then
      tokens, parts = tokens - 1, parts + limit.parts_per_token
    end
    if tokens < 0 then
      return 0, 0
    end
    return tokens, parts
  end

  function bucket.read(limit, state, value)
    local tag
    if not value then
      state.kept, state.reset_at, state.latest, state.tokens, state.parts = 0, 0, 0, 0, 0
      return
    elseif #value == SIZE then
      tag, state.kept, state.reset_at, state.latest, state.tokens, state.parts =
        unpack_struct(FORMAT, value)
    end
    if tag ~= TAG then
      damaged(limit.field)
    end
  end

  function bucket.write(_, state)
    return pack(FORMAT, TAG, state.kept, state.reset_at, state.latest, state.tokens, state.parts)
  end

  function bucket.room(limit, state, at)
    local tokens, parts = state.tokens, state.parts
    if tokens + parts > 0 then
      tokens, parts = less(limit, tokens, parts, refill(limit, at - state.latest))
    end
    state.owed_tokens, state.owed_parts = tokens, parts
    return limit.limit > 0 and limit.limit - (parts > 0 and tokens + 1 or tokens) or -1
  end

  function bucket.commit(limit, state, at, cost)
    local tokens = state.owed_tokens + cost
    state.latest, state.tokens, state.parts = at, tokens < EXACT and tokens or EXACT, state.owed_parts
    local time_to_fill = (tokens * limit.parts_per_token + state.parts) / limit.parts_per_micro
    state.expires_at = at + (time_to_fill < CENTURY and time_to_fill or CENTURY)
  end

  function bucket.refund(limit, state, at, units, stamp)
    local due_tokens, due_parts = less(limit, units, 0, refill(limit, max(at - stamp, 0)))
    bucket.room(limit, state, at)
    state.latest, state.tokens, state.parts =
      at, less(limit, state.owed_tokens, state.owed_parts, due_tokens, due_parts)
  end

  function bucket.step_back(limit, state)
    bucket.room(limit, state, state.latest)
    bucket.commit(limit, state, now, 0)
  end

  function bucket.reset(_, state)
    state.reset_at, state.latest, state.tokens, state.parts = now, 0, 0, 0
  end

  function bucket.report(_, state)
    return state.latest, state.tokens, state.parts
  end

  return bucket
end
