-- Caps and credits. A charge only holds units, under a lease. `spend` takes them for good.
--
-- The limit's own field counts what is held as used, so an instance of version 0.1 respects it.
-- The leases are in a second field, which such an instance leaves alone.

local HOLDS_TAG = 104

local function read_holds(limit, value, head_size)
  local holds = value and command('HGET', limit.hash.key, 'holds:' .. limit.field)
  if holds and (holds:byte() ~= HOLDS_TAG or #holds < head_size) then
    damaged('holds:' .. limit.field)
  end
  return holds
end

-- A cap's second field also has the total of the period before, or -1 if that is not known, when that
-- period closed, the billing day, and whether `since` is the date of a reset.
function kinds.cap()
  local HEAD, HEAD_SIZE = '<BI7I7I7I7BB', 31
  local cap, read_leases, write_leases = record(99, 'since', 'used', 'ends_at'), lease_format()
  local read_record, write_record = cap.read, cap.write
  cap.has_periods = true

  function cap.read(limit, state, value)
    read_record(limit, state, value)
    local holds, leases = read_holds(limit, value, HEAD_SIZE), ''
    state.previous, state.closed, state.day = state.since == 0 and 0 or -1, 0, 0
    state.was_reset, state.has_missed_reset = 0, false
    if holds then
      -- They differ if an instance of version 0.1 has since begun a period or made a reset.
      local _, since, ends_at, previous, closed, day, was_reset = unpack_struct(HEAD, holds)
      if ends_at == state.ends_at then
        state.previous, state.closed, state.day = previous - 1, closed, day
      end
      if since == state.since then
        leases, state.was_reset = holds:sub(HEAD_SIZE + 1), was_reset
      end
    end
    local lapsed = read_leases(limit, state, leases, 0)
    state.used = max(state.used - lapsed, state.own + state.others)
  end

  function cap.write(limit, state)
    local head = pack(HEAD, HOLDS_TAG, state.since, state.ends_at, state.previous + 1, state.closed,
      state.day, state.was_reset)
    put(limit.hash, 'holds:' .. limit.field, head .. write_leases(state))
    return write_record(limit, state)
  end

  -- The caller gives the ends of the two periods after a date that it expects to be just past.
  local function set_end(limit, state)
    if date < limit.from or date >= limit.second_end then
      error("AGAIN the server's clock has jumped", 0)
    end
    state.ends_at, state.day = date < limit.first_end and limit.first_end or limit.second_end, limit.day
  end

  local function forgive(state, since, was_reset)
    state.was_reset = was_reset
    state.since, state.used, state.own, state.others, state.leases = since, 0, 0, 0, ''
  end

  local function open_period(limit, state)
    if date >= state.ends_at then
      local closed, spent = state.ends_at, state.used - state.own - state.others
      set_end(limit, state)
      forgive(state, closed, 0)
      if state.ends_at - closed >= limit.reach then
        closed, spent = 0, 0
      end
      state.closed, state.previous = closed, spent
    end
    state.expires_at = now + state.ends_at + limit.memory - date
  end

  -- Moves the period's end to the key's billing day, or back from where a wrong clock has put it. Says
  -- whether that changed anything.
  function cap.move_period(limit, state)
    local moves = limit.moves and state.day ~= limit.day and date >= state.closed and date < state.ends_at
    if state.ends_at - date > limit.farthest then
      moves, state.closed, state.kept = true, 0, 0
    end
    if moves then
      set_end(limit, state)
      open_period(limit, state)
    end
    return moves
  end

  function cap.room(limit, state)
    return limit.limit > 0 and limit.limit - (date < state.ends_at and state.used or 0) or -1
  end

  function cap.commit(limit, state, _, cost)
    open_period(limit, state)
    state.used, state.own = state.used + cost, state.own + cost
  end

  function cap.is_in_period(state, period)
    state.has_missed_reset = period ~= state.since
    return period == state.since and state.ends_at > 0
  end

  function cap.hold(_, state, count)
    state.used, state.own = state.used - state.own + count, count
  end

  -- With a balance behind it, a cap takes only what it has room for. A reset forgives the units that
  -- were `covered` by a hold from before it.
  function cap.spend(limit, state, units, covered, work_date)
    open_period(limit, state)
    local is_late = work_date < state.closed and state.closed <= date
    local is_from_before = state.has_missed_reset or work_date < state.since and state.since <= date
    if not is_late and state.was_reset == 1 and is_from_before then
      units = units - covered
    end
    local used = is_late and state.previous or state.used
    local before = is_late and used or used - state.own - state.others
    local share = limit.has_overage and min(units, max(limit.limit - used, 0)) or units
    local taken = min(share, max(MAX_USED - before, 0))
    state[is_late and 'previous' or 'used'] = used + taken
    return units - share, before, taken, limit.limit, is_late and 1 or 0
  end

  -- The total of a period that has ended is there to be invoiced, and stays.
  function cap.reset(_, state)
    if date < state.ends_at then
      forgive(state, date, 1)
    end
  end

  function cap.history(state)
    return state.used - state.own - state.others, state.previous + 1, state.day
  end

  return cap
end

function kinds.credits()
  local credits, read_leases, write_leases = record(112, 'granted', 'spent', 'top_ups'), lease_format()
  local read_record, write_record = credits.read, credits.write

  -- `spent` leaves out what is held.
  local function set(state, granted, spent)
    state.granted, state.spent = granted, spent + state.own + state.others
    state.expires_at = granted + state.spent + state.top_ups > 0 and FOREVER or 0
  end

  local function spent_by(state)
    return state.spent - state.own - state.others
  end

  function credits.read(limit, state, value)
    read_record(limit, state, value)
    local holds = read_holds(limit, value, 1)
    state.had_holds = holds and true or false
    -- A top-up by an instance of version 0.1 takes what is held out of `granted`, and this puts it back.
    local lapsed = read_leases(limit, state, holds or ' ', 1)
    local spent = spent_by(state) - lapsed
    set(state, state.granted + max(-spent, 0), max(spent, 0))
  end

  function credits.write(limit, state)
    local leases = write_leases(state)
    if leases ~= '' or state.had_holds then
      put(limit.hash, 'holds:' .. limit.field, leases ~= '' and string.char(HOLDS_TAG) .. leases)
    end
    return write_record(limit, state)
  end

  function credits.room(_, state)
    return state.granted - state.spent
  end

  function credits.hold(_, state, count)
    local spent = spent_by(state)
    state.own = count
    set(state, state.granted, spent)
  end

  function credits.commit(limit, state, _, cost)
    credits.hold(limit, state, state.own + cost)
  end

  function credits.spend(_, state, units)
    local before = spent_by(state)
    local taken = min(units, max(MAX_USED - before, 0))
    set(state, state.granted, before + taken)
    return 0, before, taken, state.granted, 0
  end

  -- Says whether the amount, the balance and the debt are small enough.
  function credits.transfer(state, kind, amount)
    local granted, spent = state.granted, spent_by(state)
    if kind == 'top_up' then
      granted, spent = max(granted + amount - spent, 0), max(spent - granted - amount, 0)
    else
      granted, spent = max(granted - amount, 0), spent + max(amount - granted, 0)
    end
    local fits = amount <= MAX_COUNT and granted <= MAX_COUNT and spent <= MAX_USED
    if fits then
      state.top_ups = state.top_ups + 1
      set(state, granted, spent)
    end
    return fits
  end

  return credits
end

