
-- Serves each key in turn. Its part of the input is a mode, the index at which the part ends, and
-- its steps. Its part of the output is DONE and the steps' answers, NOT_RUN, or an error's text.

local PLAIN, JOURNALED = 0, 1
local DONE, NOT_RUN = 0, 1

local function run_steps(index, last)
  while index <= last do
    index = steps[input[index]](index)
  end
end

local function serve(mode, index, last)
  local start = length + 1
  output[start], length = DONE, start
  if mode == PLAIN then
    run_steps(index, last)
    return save()
  end

  local last_number, last_answers, write = open_journal()
  if mode == JOURNALED then
    if last_number >= call.number then
      error('this call was given up', 0)
    end
    run_steps(index, last)
    if touched_count > 0 then
      local answers = {}
      for position = start + 1, length do
        answers[position - start] = output[position]
      end
      write(call.number, cmsgpack.pack(answers))
    end
    return save()
  end

  -- The caller asks after a lost call. If that has not come yet, it is barred from coming later.
  if last_number == input[index] and last_answers ~= '' then
    for _, value in ipairs(cmsgpack.unpack(last_answers)) do
      answer(value)
    end
  else
    output[start] = NOT_RUN
    write(input[index], '')
    save(now + call.journal_life)
  end
end

local index = 1
for position = 1, #KEYS do
  local start, last = length + 1, input[index + 1]
  key, changes, touched_count = KEYS[position], nil, 0
  local is_served, problem = pcall(serve, input[index], index + 2, last)
  if not is_served then
    for stale = start + 1, length do
      output[stale] = nil
    end
    output[start], length = type(problem) == 'table' and problem.err or tostring(problem), start
  end
  index = last + 1
end
return cmsgpack.pack(output)
