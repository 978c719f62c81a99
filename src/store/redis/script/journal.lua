
-- Lets an instance learn what became of a call whose reply it lost.
--
-- An instance has one call at a time for a key, and sends no other until it knows. So the key need
-- only keep each instance's last call: its number, its time and its answers. They are written with
-- its charges, in one script, and so survive a failover or are lost together.
local function open_journal()
  local TAG, HEAD, HEAD_SIZE, ROSTER = 106, '<BI7I7', 15, 'calls'

  local function read(field)
    local entry = get(own, field)
    if not entry then
      return 0, 0, ''
    elseif #entry < HEAD_SIZE or entry:byte() ~= TAG then
      damaged(field)
    end
    local _, number, time = unpack_struct(HEAD, entry)
    return number, time, entry:sub(HEAD_SIZE + 1)
  end

  local entry_field = string.format('call:%d', call.instance)
  local last_number, last_time, last_answers = read(entry_field)

  -- Instances come and go, and a balance's hash never expires.
  local function enrol()
    local roster = { entry_field }
    for field in (get(own, ROSTER) or ''):gmatch('%S+') do
      if select(2, read(field)) + call.journal_life > real_time then
        roster[#roster + 1] = field
      elseif field ~= entry_field then
        put(own, field, false)
      end
    end
    put(own, ROSTER, table.concat(roster, ' '))
  end

  local function write(number, answers)
    if last_number == 0 then
      enrol()
    end
    put(own, entry_field, pack(HEAD, TAG, number, real_time) .. answers)
  end

  return last_number, last_time, last_answers, write
end
