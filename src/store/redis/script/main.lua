
-- Serves each key in turn. The input is in parts: a mode, how many keys in a row it is for, the index
-- at which it ends, and its steps. A key's output is an error's text, or a status and its steps' answers.
-- The status also says how many values follow, so that nonsense from one key spoils no other's.

local PLAIN, JOURNALED = 0, 1
local DONE, NOT_RUN, RAN_BEFORE, STATUSES = 0, 1, 2, 3

local function serve(index, last)
  while index <= last do
    local step = steps[input[index]]
    if not step then
      make_other_steps()
      step = steps[input[index]]
    end
    index = step(index)
  end
end

local function serve_once(index, last)
  local start, last_number, _, _, write = length, open_journal()
  if last_number >= call.number then
    error('this call was given up', 0)
  end
  serve(index, last)
  if changed_scopes then
    -- The key's own hash may have no state to keep it alive for the journal.
    own.needed = max(own.needed or 0, now + call.journal_life)
  end
  if own.count > 0 or changed_scopes then
    local answers = {}
    for position = start + 1, length do
      answers[position - start] = output[position]
    end
    write(call.number, cmsgpack.pack(answers))
  end
  save()
end

-- Says what became of a lost call. If that has not come yet, it is barred from coming later.
local function recover(index)
  local last_number, last_time, last_answers, write = open_journal()
  if last_number == input[index] and last_answers ~= '' then
    output[length], output[length + 1], length = RAN_BEFORE, last_time, length + 1
    for _, value in ipairs(cmsgpack.unpack(last_answers)) do
      output[length + 1], length = value, length + 1
    end
  else
    output[length] = NOT_RUN
    -- This call may itself be one that was given up, and must not undo a later entry.
    if last_number < input[index] then
      write(input[index], '')
      own.needed = now + call.journal_life
      save()
    end
  end
end

-- The part at hand and its last key, the key at hand, and where that key's output starts.
local mode, first, last, last_key, position, start = PLAIN, 0, 0, 0, 0, 0

local function serve_the_rest()
  local keys = KEYS
  for next_key = position + 1, call.keys do
    position, start = next_key, length + 1
    if position > last_key then
      mode, last_key = input[last + 1], last_key + input[last + 2]
      first, last = last + 4, input[last + 3]
    end
    own.key, own.changes, own.needed, own.count, changed_scopes = keys[next_key], nil, nil, 0, nil
    output[start], length = DONE, start
    if mode == PLAIN then
      serve(first, last)
      save()
    elseif mode == JOURNALED then
      serve_once(first, last)
    else
      recover(first)
    end
    output[start] = output[start] + (length - start) * STATUSES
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
