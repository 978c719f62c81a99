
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
    state.key, state.changed_by, state.expires_at = key, false, 0
  end
  return state
end

local function touch(limit, state)
  if not state.changed_by then
    touched_count = touched_count + 1
    touched[touched_count], state.changed_by = state, limit
  end
end

-- Works out how long the hash will live if it must live until `needed`. Returns that, and any command
-- to see to it once the hash is written: only before then can a new hash be told from a lasting one.
local function plan_life(needed)
  local ttl, life = command('PTTL', key), max(needed - now, 0)
  if ttl == -1 then
    return FOREVER
  elseif needed >= FOREVER then
    return FOREVER, { 'PERSIST', key }
  elseif ttl * 1000 >= life + call.spare then
    return now + ttl * 1000
  end
  -- A little longer than it needs, so that most calls leave the expiry alone.
  life = life + min(life / 8, DAY) + call.spare
  return now + life, { 'PEXPIRE', key, string.format('%d', life / 1000 + 1) }
end

-- Lua cannot pass more than some thousands of arguments.
local function in_parts(name, list, count)
  for from = 1, count, 1000 do
    command(name, key, unpack(list, from, count < from + 999 and count or from + 999))
  end
end

local arguments = {}

-- The hash must live until its states expire, and until `needed` if that is given.
local function save(needed)
  for index = 1, touched_count do
    local state = touched[index]
    if state.expires_at > state.kept or now > state.kept then
      needed = max(needed or 0, state.expires_at)
    end
  end
  local kept, keep
  if needed then
    kept, keep = plan_life(needed)
  end

  local count = 2 * touched_count
  for index = 1, touched_count do
    local state = touched[index]
    local limit = state.changed_by
    if kept then
      state.kept = kept
    end
    arguments[2 * index - 1], arguments[2 * index] = limit.field, limit.kind.write(limit, state)
  end
  local deleted = changes and {}
  if changes then
    for field, value in pairs(changes) do
      if value then
        arguments[count + 1], arguments[count + 2], count = field, value, count + 2
      else
        deleted[#deleted + 1] = field
      end
    end
  end

  -- This comes first: a server that is out of memory refuses only a script's first write, and
  -- never a deletion.
  in_parts('HSET', arguments, count)
  if keep then
    command(unpack(keep))
  end
  if deleted then
    in_parts('HDEL', deleted, #deleted)
  end
end
