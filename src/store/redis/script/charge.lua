
-- What every request asks of a key. A step takes its arguments from `input`, after its own name at
-- `index`, adds its answer to `output`, and returns the index of the next step.

local input = cmsgpack.unpack(ARGV[3])
local output, length = { real_time }, 1
local steps = {}

function steps.clock(index)
  now, date = input[index + 1], input[index + 2]
  return index + 3
end

-- Charges as many as fit of `count` requests that are alike. Answers how many, how far time had to
-- be put forward, and if any is refused or the caller asks, a report on each limit.
function steps.charge(index)
  local set, cost, count = sets[input[index + 1]], input[index + 2], input[index + 3]
  local at, admitted, limits = now, count, #set
  for position = 1, limits do
    local latest = load(set[position]).latest
    if latest > at then
      at = latest
    end
  end
  for position = 1, limits do
    local limit = set[position]
    local room, units = limit.kind.room(limit, limit.state, at), limit.kind.units or cost
    limit.is_short = room < units * count
    if limit.is_short and not limit.shadow then
      admitted = min(admitted, room < units and 0 or floor(room / units))
    end
  end

  output[length + 1], output[length + 2] = admitted, at - now
  length = length + 2
  local reports = input[index + 4] == 1 or admitted < count
  for position = 1, limits do
    local limit = set[position]
    local kind, state = limit.kind, limit.state
    local is_charged = admitted > 0 and not (limit.shadow and limit.is_short)
    if is_charged then
      kind.commit(limit, state, at, (kind.units or cost) * admitted)
      touch(limit, state)
    end
    if limit.shadow then
      output[length + 1], length = is_charged and 1 or 0, length + 1
    end
    if reports then
      output[length + 1], output[length + 2], output[length + 3] =
        kind.report(limit, state, is_charged and admitted == count and 0 or cost)
      length = length + 3
    end
  end
  return index + 5
end
