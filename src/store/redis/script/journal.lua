-- Lets a settlement be sent again when its reply is lost.
--
-- A key keeps each instance's highest serial number, and the answers that it may not have heard. They
-- are written with the settlement, in one script, and so survive a failover or are lost together.
local function open_journal()
  local TAG, HEAD, HEAD_SIZE, ROSTER = 106, '<BI7I7', 15, 'calls'

  local function read(field)
    local entry = get(own, field)
    if not entry then
      return 0, 0
    elseif #entry < HEAD_SIZE or entry:byte() ~= TAG then
      damaged(field)
    end
    local _, serial, time = unpack_struct(HEAD, entry)
    return serial, time, entry:sub(HEAD_SIZE + 1)
  end

  local entry_field = string.format('call:%d', call.instance)
  local highest, _, answers = read(entry_field)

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

  local function write(serial, kept)
    if highest == 0 then
      enrol()
    end
    put(own, entry_field, pack(HEAD, TAG, serial, real_time) .. cmsgpack.pack(kept))
  end

  return highest, answers and cmsgpack.unpack(answers) or {}, write
end

