{{/* Refuses values that would lose events or could never work. */}}
{{- define "sharedpq.check" -}}
{{- $store := .Values.store -}}
{{- $config := .Values.config -}}
{{- $places := compact (list $store.url $store.volume.existingClaim $store.volume.storageClass $store.volume.nfs.server) -}}
{{- if gt (len $places) 1 -}}
  {{- fail "set only one of store.url, store.volume.existingClaim, store.volume.storageClass and store.volume.nfs.server" -}}
{{- end -}}
{{- if and (not (include "sharedpq.claim" .)) (not (include "sharedpq.isRemote" .)) -}}
  {{- if not $store.allowPodDisk -}}
    {{- fail "the store would be on the pod's own disk, and its backlog lost with the pod. Set store.url to s3://bucket/prefix, or set a ReadWriteMany volume under store.volume. If you do mean it, set store.allowPodDisk=true" -}}
  {{- else if and (not $store.url) (or .Values.scanner.enabled .Values.migration.enabled) -}}
    {{- fail "the scanner and the migration need a shared store; they cannot see another pod's disk" -}}
  {{- end -}}
{{- end -}}
{{- range $store.volume.nfs.mountOptions -}}
  {{- if regexMatch "(^|,)(soft|softerr|nocto)(,|$)" . -}}
    {{- fail (printf "store.volume.nfs.mountOptions: %s is unsafe; a soft mount can corrupt data, and nocto hides heartbeats" .) -}}
  {{- end -}}
{{- end -}}
{{- $owned := dict "store.url" "store.url" "store.options" "store.options" "node.shutdown_timeout" "shutdown.timeoutSeconds" "node.workers" "workers" "node.id" "" "admin.listen" "" -}}
{{- range $path, $value := $owned -}}
  {{- $parts := splitList "." $path -}}
  {{- if hasKey (get $config (first $parts) | default dict) (last $parts) -}}
    {{- fail (printf "config.%s is set by the chart%s" $path (ternary (printf "; use %s" $value) "" (ne $value ""))) -}}
  {{- end -}}
{{- end -}}
{{- if not $config.destinations -}}
  {{- fail "config.destinations needs a destination, such as: out: {type: http, url: https://logs.example.com/}" -}}
{{- end -}}
{{- if .Values.keda.enabled -}}
  {{- $_ := required "keda.prometheusAddress is required" .Values.keda.prometheusAddress -}}
  {{- if and (eq (int .Values.keda.minReplicas) 0) (not .Values.scanner.enabled) -}}
    {{- fail "keda.minReplicas=0 needs scanner.enabled=true, or nothing would report a backlog while no relay runs" -}}
  {{- end -}}
{{- end -}}
{{- if and .Values.keda.backlogBytesPerPod (not .Values.keda.enabled) -}}
  {{- fail "keda.backlogBytesPerPod needs keda.enabled=true" -}}
{{- end -}}
{{- if and .Values.migration.enabled (ne (len (compact (list .Values.migration.url .Values.migration.existingClaim))) 1) -}}
  {{- fail "set either migration.url or migration.existingClaim" -}}
{{- end -}}
{{- end }}

{{- define "sharedpq.isRemote" -}}
{{- $url := lower .Values.store.url -}}
{{- if and (regexMatch "^[a-z][a-z0-9]*://" $url) (not (regexMatch "^(file|memory)://" $url)) }}true{{ end -}}
{{- end }}

{{- define "sharedpq.storeUrl" -}}
{{- .Values.store.url | default (printf "/data/%s" .Values.store.volume.directory | clean) -}}
{{- end }}

{{- define "sharedpq.migrationUrl" -}}
{{- .Values.migration.url | default (printf "/old/%s" .Values.migration.directory | clean) -}}
{{- end }}

{{/* A relay's whole configuration. */}}
{{- define "sharedpq.config" -}}
{{- include "sharedpq.check" . -}}
{{- $stable := eq .Values.kind "StatefulSet" -}}
{{- $config := deepCopy .Values.config -}}
{{- $defaults := dict
  "store" (dict "url" (include "sharedpq.storeUrl" .) "options" .Values.store.options)
  "node" (dict "heartbeat_interval" "10s" "on_shutdown" (ternary "keep" "handoff" $stable) "shutdown_timeout" (printf "%ds" (int .Values.shutdown.timeoutSeconds)))
  "orphans" (dict "scan_interval" "30s" "threshold" (ternary "10m" "2m" $stable))
  "admin" (dict "listen" ":9477")
-}}
{{- /* An image from before there were workers refuses the key. */ -}}
{{- if ne (toString .Values.workers) "1" -}}
  {{- $_ := set $defaults.node "workers" .Values.workers -}}
{{- end -}}
{{- range $section, $keys := $defaults -}}
  {{- range $key, $value := get $config $section | default dict -}}
    {{- $_ := set $keys $key $value -}}
  {{- end -}}
  {{- $_ := set $config $section $keys -}}
{{- end -}}
{{- $_ := set $config "sources" ($config.sources | default (dict "web" (dict "type" "http" "listen" ":8080"))) -}}
{{- toYaml $config -}}
{{- end }}

{{/* The sources' ports, as a JSON list. */}}
{{- define "sharedpq.ports" -}}
{{- $ports := list -}}
{{- $taken := dict "TCP 9477" "the admin port" -}}
{{- range $name, $source := (include "sharedpq.config" . | fromYaml).sources -}}
  {{- $type := $source.type | toString | trim | lower | replace "-" "_" | replace " " "_" -}}
  {{- /* The other types pull their events, or are plug-ins, whose keys mean nothing to the chart. */ -}}
  {{- if has $type (list "http" "splunk_hec" "elasticsearch" "loki" "fluent" "otlp" "tcp" "udp" "syslog") -}}
    {{- $listen := $source.listen | default "" | toString -}}
    {{- if not (regexMatch "^(0\\.0\\.0\\.0|\\[::\\])?:[0-9]+$" $listen) -}}
      {{- fail (printf "config.sources.%s.listen must be a port on every interface, such as \":8080\", or the Service cannot reach it" $name) -}}
    {{- end -}}
    {{- $port := regexFind "[0-9]+$" $listen | atoi -}}
    {{- $protocol := ternary "UDP" "TCP" (or (eq $type "udp") (eq ($source.protocol | toString | lower) "udp")) -}}
    {{- $key := printf "%s %d" $protocol $port -}}
    {{- if hasKey $taken $key -}}
      {{- fail (printf "config.sources.%s.listen: %s has port %d already" $name (get $taken $key) $port) -}}
    {{- end -}}
    {{- $_ := set $taken $key (printf "source %s" $name) -}}
    {{- $label := ternary $name (printf "%s-%d" (lower $protocol) $port) (regexMatch "^[a-z0-9]([a-z0-9-]*[a-z0-9])?$" $name) -}}
    {{- $ports = append $ports (dict "name" $label "port" $port "protocol" $protocol) -}}
  {{- end -}}
{{- end -}}
{{- toJson $ports -}}
{{- end }}
