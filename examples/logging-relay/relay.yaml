# Delivers what programs have logged to the queue `logs`. A destination drains the queue that has its name.
store:
  url: ${STORE}
destinations:
  logs:
    type: http
    url: ${WEBHOOK}
    time_field: time
