
-- Reading the states of the key at hand once, and writing what has changed in one command.
--
-- A script has no rollback, so nothing is written until all of a key's steps have succeeded.

-- One table for each field, used again for key after key: making tables is what Lua is slowest at.
local states, made = {}, {}
local touched, touched_count = {}, 0

local sets = cmsgpack.unpack(ARGV[2])
for _, set in ipairs(sets) do
  for _, limit in ipairs(set) do
    made[limit.kind] = made[limit.kind] or kinds[limit.kind]()
    states[limit.field] = states[limit.field] or {}
    limit.kind, limit.state = made[limit.kind], states[limit.field]
  end
end

local function load(limit)
  local state = limit.state
  if state.key ~= key then
    limit.kind.read(limit, state, command('HGET', key, limit.field))
    state.key, state.is_touched = key, false
  end
  return state
end

local function touch(limit, state)
  if not state.is_touched then
    touched_count = touched_count + 1
    touched[touched_count], state.is_touched = state, true
  end
  state.limit = limit
end

-- `ttl` is from before the hash was written, when a new one could be told from a lasting one.
local function keep(ttl, keep_until)
  local wanted = floor(min(keep_until - now, 36525 * DAY) / 1000) + 1
  if keep_until >= FOREVER then
    command('PERSIST', key)
  elseif ttl ~= -1 and ttl < wanted then
    command('PEXPIRE', key, string.format('%d', wanted))
  end
end

local arguments = {}

local function save(keep_until)
  local count = 0
  for index = 1, touched_count do
    local state = touched[index]
    local limit = state.limit
    local expires_at = limit.kind.expires_at(limit, state)
    if expires_at > state.kept or now > state.kept then
      -- A little longer than it needs, so that most calls leave the expiry alone.
      local needed = expires_at == FOREVER and FOREVER or min(max(expires_at, now), EXACT * 1.5)
      state.kept = min(needed + min((needed - now) / 8, DAY) + call.spare, FOREVER)
      keep_until = max(keep_until or 0, state.kept)
    end
    arguments[count + 1], arguments[count + 2] = limit.field, limit.kind.write(limit, state)
    count = count + 2
  end
  local deleted
  if changes then
    deleted = {}
    for field, value in pairs(changes) do
      if value then
        arguments[count + 1], arguments[count + 2] = field, value
        count = count + 2
      else
        deleted[#deleted + 1] = field
      end
    end
  end

  -- A server that is out of memory refuses only a script's first write, and never a deletion.
  local ttl = keep_until and command('PTTL', key)
  for from = 1, count, 1000 do
    command('HSET', key, unpack(arguments, from, count < from + 999 and count or from + 999))
  end
  if keep_until then
    keep(ttl, keep_until)
  end
  for from = 1, deleted and #deleted or 0, 1000 do
    command('HDEL', key, unpack(deleted, from, min(from + 999, #deleted)))
  end
end
