-- Serves each key in turn. The input is in parts: how many keys in a row it is for, the index at which it
-- ends, how many scoped hashes each of them has, and its steps. A key's output is an error's text, or how
-- many answers follow and then those. So nonsense from one key spoils no other's.

-- The part at hand and its last key, the key at hand, and where that key's output starts.
local keys, first, last, last_key, position, start

-- The names of scoped hashes follow those of the keys. This is the place of the last that has been used.
local scoped_count, last_scoped

local function serve_the_rest()
  for next_key = position + 1, call.keys do
    position, start = next_key, length + 1
    if position > last_key then
      last_key, scoped_count, first, last = last_key + input[last + 1], input[last + 3], last + 4, input[last + 2]
    end
    for place = 1, scoped_count do
      local hash = sets.hashes[place]
      last_scoped = last_scoped + 1
      hash.key, hash.changes, hash.needed, hash.count = keys[last_scoped], nil, nil, 0
    end
    own.key, own.changes, own.needed, own.count, changed_scopes = keys[next_key], nil, nil, 0, nil
    output[start], length = 0, start
    local index = first
    while index <= last do
      local step = steps[input[index]]
      if not step then
        make_other_steps()
        step = steps[input[index]]
      end
      index = step(index)
    end
    save()
    output[start] = length - start
  end
end

-- Calls mostly repeat their arguments, so a function keeps what it has made of the last few short ones.
local known, known_count = {}, 0

local function recall(text, make)
  local value = known[text]
  if not value then
    value = make(text)
    if #text <= 2048 then
      if known_count == 256 then
        known, known_count = {}, 0
      end
      known[text], known_count = value, known_count + 1
    end
  end
  return value
end

local function serve(names, arguments)
  local unpack_message = cmsgpack.unpack
  call, sets, input =
    recall(arguments[1], unpack_message), recall(arguments[2], prepare_sets), recall(arguments[3], unpack_message)
  -- Instances that go by their own clocks may just disagree.
  real_time, clock_slack = call.time, FOREVER
  if not real_time then
    local time = command('TIME')
    real_time, clock_slack = time[1] * 1e6 + time[2], 1e6
  end
  -- What an earlier call has read may have changed since.
  local states = sets.states
  for index = 1, #states do
    states[index].key = false
  end
  own, last_scoped = sets.hashes[0], call.keys
  keys, last, last_key, position, now, date = names, 0, 0, 0, real_time, real_time
  -- It has room for the answer to one charge.
  output, length = { real_time, nil, nil, nil, nil, nil, nil, nil }, 1

  -- An error is one key's alone.
  repeat
    local is_finished, problem = pcall(serve_the_rest)
    if not is_finished then
      for stale = #output, start + 1, -1 do
        output[stale] = nil
      end
      output[start], length = type(problem) == 'table' and problem.err or tostring(problem), start
    end
  until is_finished
  return cmsgpack.pack(output)
end
