-- For wrk: POST a different short text each time.
local count = 0

function request()
  count = count + 1
  local body = string.format('{"text": "My order %d has not arrived"}', count % 900 + 100)
  return wrk.format("POST", nil, { ["Content-Type"] = "application/json" }, body)
end
