-- Serves each key in turn. The input is in parts: how many keys in a row it is for, the index at which it
-- ends, and its steps. A key's output is an error's text, or how many answers follow and then those.
-- So nonsense from one key spoils no other's.

-- The part at hand and its last key, the key at hand, and where that key's output starts.
local first, last, last_key, position, start = 0, 0, 0, 0, 0

local function serve_the_rest()
  local keys = KEYS
  for next_key = position + 1, call.keys do
    position, start = next_key, length + 1
    if position > last_key then
      last_key, first, last = last_key + input[last + 1], last + 3, input[last + 2]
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
