
-- Reading the states of the key at hand once, and writing what has changed in one command.
--
-- A script has no rollback, so nothing is written until all of a key's steps have succeeded.

local made = {}

-- The scoped hashes that the key at hand has changed.
local changed_scopes

-- Gives each limit its kind, its hash and a table for its state. Hash 0 is the key's own.
local function prepare_sets(text)
  local lists, hashes, states = cmsgpack.unpack(text), { [0] = new_hash() }, {}
  for _, set in ipairs(lists) do
    for _, limit in ipairs(set) do
      local kind, place = made[limit.kind] or kinds[limit.kind](), limit.scoped or 0
      local hash = hashes[place] or new_hash()
      local state = hash.states[limit.field] or {}
      made[limit.kind], hashes[place], hash.states[limit.field], states[#states + 1] = kind, hash, state, state
      limit.kind, limit.hash, limit.state = kind, hash, state
    end
  end
  lists.hashes, lists.states = hashes, states
  return lists
end

local function load(limit)
  local state, key = limit.state, limit.hash.key
  if state.key ~= key then
    limit.kind.read(limit, state, command('HGET', key, limit.field))
    state.key, state.changed_by, state.expires_at = key, false, 0
  end
  return state
end

local function touch(limit, state)
  local hash, kept = limit.hash, state.kept
  if state.expires_at > kept or now > kept then
    hash.needed = max(hash.needed or 0, state.expires_at)
  end
  if not state.changed_by then
    local count = hash.count + 1
    hash.count, hash.touched[count], state.changed_by = count, state, limit
    if count == 1 and hash ~= own then
      changed_scopes = changed_scopes or {}
      changed_scopes[#changed_scopes + 1] = hash
    end
  end
end

-- State from further in the future than its period would block its key for longer than that.
local function step_back(limit, state)
  local lead = state.latest - now
  if lead > clock_slack and lead > (limit.length or limit.limit * limit.parts_per_token / limit.parts_per_micro) then
    limit.kind.step_back(limit, state)
    state.kept, state.reset_at = 0, min(state.reset_at, now)
    touch(limit, state)
  end
end

-- A hash with no expiry has a balance, or has lost its expiry. Returns until when it must live.
local function needed_by_all(key)
  local page = redis.pcall('HSCAN', key, 0, 'COUNT', 500)
  if page.err or page[1] ~= '0' then
    return FOREVER
  end
  local fields, needed = page[2], 0
  for index = 1, #fields, 2 do
    local field, value = fields[index], fields[index + 1]
    local is_state = #value >= 8 and not (field:find('#%d+$') or field:find('^holds:') or field:find('^call') or field == 'lockout:window')
    if field:find('^top%-up:') or is_state and value:byte() == 112 then
      return FOREVER
    elseif is_state then
      local kept = select(2, unpack_struct('<BI7', value))
      needed = max(needed, kept < FOREVER and kept or now + 400 * DAY)
    end
  end
  return needed
end

-- Works out how long the hash will live if it must live until `ends_at`. Returns that, and any command
-- to see to it once the hash is written: only before then can a new hash be told from a lasting one.
local function plan_life(key, ends_at)
  local ttl = command('PTTL', key)
  if ttl == -1 and ends_at < FOREVER then
    ends_at = max(ends_at, needed_by_all(key))
  end
  local life = max(ends_at - now, 0)
  if ends_at >= FOREVER then
    return FOREVER, ttl ~= -1 and { 'PERSIST', key } or nil
  elseif ttl * 1000 >= life + call.spare then
    return now + ttl * 1000
  end
  -- A little longer than it needs, so that most calls leave the expiry alone.
  life = life + min(life / 8, DAY) + call.spare
  return now + life, { 'PEXPIRE', key, string.format('%d', life / 1000 + 1) }
end

-- Lua cannot pass more than some thousands of arguments.
local function in_parts(name, key, list, count)
  for from = 1, count, 1000 do
    command(name, key, unpack(list, from, count < from + 999 and count or from + 999))
  end
end

local arguments = {}

local function save_hash(hash)
  local key, touched, kept, keep = hash.key, hash.touched, nil, nil
  if hash.needed then
    kept, keep = plan_life(key, hash.needed)
  end

  local arguments, count, deleted = arguments, 0, nil
  for index = 1, hash.count do
    local state = touched[index]
    local limit = state.changed_by
    if kept then
      state.kept = kept
    end
    local value = limit.kind.write(limit, state)
    if state.expires_at < 0 then
      put(hash, limit.field, false)
    else
      arguments[count + 1], arguments[count + 2], count = limit.field, value, count + 2
    end
  end
  -- Writing a state can add to these.
  if hash.changes then
    for field, value in next, hash.changes do
      if value then
        arguments[count + 1], arguments[count + 2], count = field, value, count + 2
      else
        deleted = deleted or {}
        deleted[#deleted + 1] = field
      end
    end
  end

  -- This comes first: a server that is out of memory refuses only a script's first write, and
  -- never a deletion.
  in_parts('HSET', key, arguments, count)
  if keep then
    command(unpack(keep))
  end
  if deleted then
    in_parts('HDEL', key, deleted, #deleted)
  end
end

local function save()
  if changed_scopes then
    for _, hash in ipairs(changed_scopes) do
      save_hash(hash)
    end
  end
  save_hash(own)
end
