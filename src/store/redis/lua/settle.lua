-- Charges each limit's cost, which is the excess, and gives back what it may of each surplus. The
-- arguments are the admission's stamp, and for each limit a receipt or nothing.

local valid = stored[1] and read('<d', ARGV[count + 2]) == stamp
local changed = false
for index = 1, count do
  local receipt = ARGV[count + 2 + index]
  changed = limits[index].charge(0) or changed
  if valid and receipt ~= '' then
    limits[index].refund(receipt, max(until_time(booked, booked_ns), 0))
    changed = true
  end
end
if changed then
  save()
end
return ''
