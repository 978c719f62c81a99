
-- The other steps. Most calls have none of them, and making a function takes time.
local function make_other_steps()
  local function answer(...)
    for index = 1, select('#', ...) do
      output[length + index] = select(index, ...)
    end
    length = length + select('#', ...)
  end

  local function report(limit, state)
    local at = max(now, state.latest)
    limit.kind.room(limit, state, at)
    answer(at, limit.kind.report(limit, state, 0))
  end

  -- Nothing may overtake a settlement that was turned away.
  function steps.after(index)
    if open_journal() < input[index + 1] then
      error('AGAIN the settlement before it has not run', 0)
    end
    return index + 2
  end

  -- Runs the steps that follow unless they have run. Answers 0 if they run now, or 1 if they ran before,
  -- and then their answers; or 2 if those are gone.
  function steps.once(index)
    local serial, oldest, count = unpack(input, index + 1, index + 3)
    local first, highest, kept, write = index + 4, open_journal()
    if serial <= highest then
      for _, answers in ipairs(kept) do
        if answers[1] == serial then
          answer(1, unpack(answers, 2))
          return first + count
        end
      end
      answer(2)
      return first + count
    end

    answer(0)
    local start, next_step = length, first
    while next_step < first + count do
      next_step = steps[input[next_step]](next_step)
    end
    while kept[1] and kept[1][1] < oldest do
      table.remove(kept, 1)
    end
    kept[#kept + 1] = { serial, unpack(output, start + 1, length) }
    write(serial, kept)
    -- The key's own hash may have no state to keep it alive for the journal, which need not outlive what it guards.
    if changed_scopes or own.count == 0 then
      local needed = now
      for _, hash in ipairs(changed_scopes or {}) do
        for place = 1, hash.count do
          needed = max(needed, hash.touched[place].expires_at, hash.touched[place].kept)
        end
      end
      own.needed = max(own.needed or 0, min(needed, now + call.journal_life))
    end
    return next_step
  end

  function steps.add(index)
    local limit = sets[input[index + 1]][1]
    local state = load(limit)
    local at = max(now, state.latest)
    limit.kind.room(limit, state, at)
    limit.kind.commit(limit, state, at, input[index + 2])
    touch(limit, state)
    report(limit, state)
    return index + 3
  end

  function steps.refund(index)
    local limit = sets[input[index + 1]][1]
    local units, stamp = input[index + 2], input[index + 3]
    local state = load(limit)
    -- What a reset has forgiven must not be taken out of later usage.
    if stamp >= state.reset_at then
      limit.kind.refund(limit, state, max(now, state.latest), units, stamp)
      touch(limit, state)
    end
    report(limit, state)
    return index + 4
  end

  -- Lets go of slots or units. This instance then holds at least so many, and at most so many more.
  function steps.hold(index)
    local limit = sets[input[index + 1]][1]
    local period, released, least, more = unpack(input, index + 2, index + 5)
    local state = load(limit)
    if limit.kind.has_periods and not limit.kind.is_in_period(state, period) then
      released, least = 0, 0
    end
    local count = min(max(state.own - released, least), least + more)
    if state.own + count > 0 then
      limit.kind.hold(limit, state, count)
      touch(limit, state)
    end
    return index + 6
  end

  -- Deletes a window or bucket that has nothing left in it, from a hash that a balance keeps for ever.
  function steps.tidy(index)
    local limit = sets[input[index + 1]][1]
    local state = load(limit)
    local is_empty = limit.kind.room(limit, state, max(now, state.latest)) == limit.limit
    if is_empty and state.kept > 0 and command('PTTL', own.key) == -1 then
      state.kept, state.expires_at = FOREVER, -1
      touch(limit, state)
    end
    return index + 2
  end

  -- Spends from a cap or a balance, and what is left over from the next. For each it answers what had
  -- been spent, what it took, its capacity, and whether that went to the period before.
  function steps.spend(index)
    local units, covered, work_date = unpack(input, index + 2, index + 4)
    for _, limit in ipairs(sets[input[index + 1]]) do
      if units > 0 then
        local state = load(limit)
        local rest, before, taken, capacity, late = limit.kind.spend(limit, state, units, covered, work_date)
        touch(limit, state)
        answer(before, taken, capacity, late)
        units = rest
      else
        answer(0, 0, 0, 0)
      end
    end
    return index + 5
  end

  function steps.usage(index)
    for _, limit in ipairs(sets[input[index + 1]]) do
      local state = load(limit)
      step_back(limit, state)
      report(limit, state)
      if limit.kind.has_periods then
        answer(limit.kind.history(state))
      end
    end
    return index + 2
  end

  function steps.reset(index)
    for _, limit in ipairs(sets[input[index + 1]]) do
      local state = limit.kind.reset and load(limit)
      if state and (state.kept > 0 or state.changed_by) then
        limit.kind.reset(limit, state)
        touch(limit, state)
      end
    end
    return index + 2
  end

  -- Answers 0 if the id is known, 1 if the amount is moved, or 2 if it is too large; and the balance.
  function steps.transfer(index)
    local limit, receipt = sets[input[index + 1]][1], 'top-up:' .. input[index + 3]
    local state, outcome = load(limit), 2
    if get(limit.hash, receipt) then
      outcome = 0
    elseif limit.kind.transfer(state, input[index + 2], input[index + 4]) then
      put(limit.hash, receipt, '')
      touch(limit, state)
      outcome = 1
    end
    answer(outcome, state.granted, state.spent)
    return index + 5
  end

  -- The two steps of the names that a Layer has kept money under, each on a line of its own.
  function steps.names(index)
    answer(get(own, 'names') or '')
    return index + 1
  end

  function steps.add_name(index)
    local names, line = get(own, 'names') or '', input[index + 1] .. '\n'
    if not ('\n' .. names):find('\n' .. line, 1, true) then
      put(own, 'names', names .. line)
      own.needed = now + CENTURY / 2
    end
    return index + 2
  end

  -- Changes an address's record, or only looks at it. Answers the time, the end of any lock,
  -- from when failures count, their number, and the cooldown if this failure earned one.
  function steps.lockout(index)
    local set, change, time = sets[input[index + 1]], input[index + 2], input[index + 3]
    local rule, counter = set[1], set[2]
    local history, failures, window = load(rule), load(counter), counter.kind

    -- If the clock has stepped back, the record goes back with it.
    local lead = max(failures.latest, failures.reset_at) - now
    if lead > clock_slack then
      history.locked_until, history.counted_from = max(history.locked_until - lead, 0), max(history.counted_from - lead, 0)
      history.expires_at = history.counted_from + rule.memory
      window.step_back(counter, failures)
      failures.kept, failures.reset_at, history.kept = 0, min(failures.reset_at, now), 0
      touch(rule, history)
      touch(counter, failures)
    end
    local at, cooldown = max(now, failures.latest), 0

    -- Instances can differ in their windows, and a short one must not erase what a long one counts.
    counter.own_length = counter.own_length or counter.length
    local longest = tonumber(failures.latest > 0 and get(own, 'lockout:window')) or 0
    counter.length = max(counter.own_length, at - failures.latest < longest and longest or 0)

    local function start_afresh(locked_until, counted_from, offences)
      history.locked_until, history.counted_from = locked_until, counted_from
      history.offences, history.expires_at = offences, counted_from + rule.memory
      window.reset(counter, failures)
      touch(rule, history)
      touch(counter, failures)
    end

    window.room(counter, failures, at)
    local is_counted = now - time >= history.counted_from or history.locked_until == 0 and history.counted_from > now
    if change == 'count' and is_counted then
      put(own, 'lockout:window', string.format('%d', counter.length))
      window.commit(counter, failures, at, 1)
      touch(counter, failures)
      if window.room(counter, failures, at) <= 0 then
        local offences = max(at - history.counted_from, 0) < rule.cap and history.offences or 0
        cooldown = min(rule.cooldown * 2 ^ offences, max(rule.cap, rule.cooldown))
        start_afresh(at + cooldown, at + cooldown, offences + 1)
      end
    elseif change == 'lock' or change == 'extend' and now + time > history.locked_until then
      start_afresh(now + time, now + time, history.offences)
    elseif change == 'lift' then
      start_afresh(0, min(history.counted_from, now), 0)
    end
    answer(now, history.locked_until, history.counted_from, window.report(counter, failures, 0), cooldown)
    return index + 4
  end

  -- The two steps of a lockout's list of addresses, which is a sorted set by the end of each lock.
  function steps.enlist(index)
    local locked_until = input[index + 2]
    local _, keep = plan_life(own.key, locked_until)
    command('ZADD', own.key, 'GT', string.format('%d', locked_until), input[index + 1])
    if keep then
      command(unpack(keep))
    end
    command('ZREMRANGEBYSCORE', own.key, 0, string.format('%d', now))
    return index + 3
  end

  function steps.list(index)
    local cursor, members = unpack(command('ZSCAN', own.key, input[index + 1], 'COUNT', 200))
    answer(cursor, #members / 2)
    for position = 1, #members, 2 do
      answer(members[position])
    end
    return index + 2
  end
end
