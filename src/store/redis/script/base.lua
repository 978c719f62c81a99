-- What every part of the script shares: the call, the time, and the hash of the key at hand.
--
-- As a script, all of this runs for each call. As a function, it runs once, and then only `serve` does.
--
-- Numbers are doubles, and so exact only below 2^53. Times are in microseconds.

local command, pack, unpack_struct = redis.call, struct.pack, struct.unpack
local floor, min, max = math.floor, math.min, math.max

local MAX_COUNT = 999999999999999
local MAX_USED = 2 * MAX_COUNT
local EXACT = 2 ^ 52
local FOREVER = 2 ^ 53
local DAY = 86400e6
local CENTURY = 36525 * DAY

-- The call's heading, its lists of limits, its steps, and the server's time.
local call, sets, input, real_time

-- State that is further ahead of the clock than this shows that the clock has stepped back.
local clock_slack

-- For durations and for calendars. Only a manual clock sets them apart from the real time.
local now, date

-- One hash holds all that a Layer knows of a key. Each value of a scope has one of its own, so that it
-- expires by itself. A hash has:
--   key      its name
--   states   the states that have been read from it, by field
--   touched  the `count` of them that have changed
--   changes  other fields, which are to be written, or if false, deleted
--   needed   until when it must now live, if it is not known to live that long
local function new_hash()
  return { key = false, states = {}, touched = {}, count = 0, changes = nil, needed = nil }
end

-- The hash of the key at hand. One table serves key after key: making tables is what Lua is slowest at.
local own

local function get(hash, field)
  local changes = hash.changes
  if changes and changes[field] ~= nil then
    return changes[field]
  end
  return command('HGET', hash.key, field)
end

local function put(hash, field, value)
  hash.changes = hash.changes or {}
  hash.changes[field] = value
end

local function damaged(field)
  error('its field "' .. field .. '" is in an unknown format', 0)
end

-- Each kind of limit is made only if the call has one. It has:
--   read, write  its state from and to a field's value
--   room         the units that fit at a time, or less than 0 if not even a free request does
--   commit       charges units, which `room` must just have been asked about, and sets `expires_at`
--   step_back    for a rate limit: dates all that is in use now
--   refund, reset, and report, which gives three numbers for the caller to work out the rest from
-- A state has `latest`, before which time never runs, and `kept`, until which the hash is known to live.
-- One whose `expires_at` is below 0 is deleted.
local kinds = {}
