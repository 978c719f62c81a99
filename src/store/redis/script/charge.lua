
-- What every request asks of a key. A step takes its arguments from `input`, after its own name at
-- `index`, adds its answer to `output`, and returns the index of the next step.

local output, length
local steps = {}

function steps.clock(index)
  now, date = input[index + 1], input[index + 2]
  return index + 3
end

-- Charges as many as fit of `count` requests that are alike. Answers how many, how far time had to
-- be put forward, and if any is refused or the caller asks, a report on each limit. A cap also
-- answers which period it is in, and how much the balance behind it took.
function steps.charge(index)
  local input, output = input, output
  local set, cost, count = sets[input[index + 1]], input[index + 2], input[index + 3]
  local at, admitted, position, limits = now, count, 1, #set
  while position <= limits do
    local limit = set[position]
    local kind, state = limit.kind, load(limit)
    if state.latest > now then
      step_back(limit, state)
    end
    if state.latest > at then
      at, admitted, position = state.latest, count, 1
    else
      if kind.has_periods and kind.move_period(limit, state) then
        touch(limit, state)
      end
      local room, units = kind.room(limit, state, at), kind.units or limit.cost or cost
      if limit.has_overage then
        local credits = set[position + 1]
        limit.room = max(room, 0)
        room = limit.room + max(credits.kind.room(credits, load(credits)), 0)
      end
      local is_short = room < units * count
      if limit.is_idle then
        -- It is only reported on.
      elseif limit.shadow then
        limit.is_spared = is_short
      elseif is_short then
        admitted = min(admitted, room < units and 0 or floor(room / units))
      end
      position = position + 1
    end
  end

  local last, reports = length + 2, input[index + 4] == 1 or admitted < count
  output[last - 1], output[last] = admitted, at - now
  for position = 1, limits do
    local limit = set[position]
    local kind, state, is_spared = limit.kind, limit.state, limit.is_spared
    local is_charged, units = admitted > 0 and not is_spared and not limit.is_idle, limit.cost or cost
    local overage = is_charged and limit.has_overage and max(units * admitted - limit.room, 0) or 0
    if is_charged then
      kind.commit(limit, state, at, (kind.units or units) * admitted - overage)
      touch(limit, state)
    end
    if kind.has_periods then
      output[last + 1], output[last + 2], last = state.since, overage, last + 2
      if overage > 0 then
        local credits = set[position + 1]
        credits.kind.commit(credits, credits.state, at, overage)
        touch(credits, credits.state)
      end
    end
    if is_spared ~= nil then
      output[last + 1], last = is_charged and 1 or 0, last + 1
    end
    if reports then
      output[last + 1], output[last + 2], output[last + 3] =
        kind.report(limit, state, is_charged and admitted == count and 0 or units)
      last = last + 3
    end
  end
  length = last
  return index + 5
end
