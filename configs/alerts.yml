# Example alert rules for Prometheus. They expect the scrape job to be called "farblock".
groups:
  - name: farblock
    rules:
      - alert: FarblockDown
        expr: up{job="farblock"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "farblockd on {{ $labels.instance }} does not answer"
          description: "Hosts may be waiting for their disks. See `systemctl status farblockd`."

      - alert: FarblockNamespaceOffline
        expr: farblock_namespace_offline == 1
        labels: { severity: critical }
        annotations:
          summary: "Namespace {{ $labels.nsid }} of {{ $labels.subsystem }} is offline"
          description: "`farblockd status` says why. Fix the cause, and run `farblockd reload`."

      - alert: FarblockPoolOffline
        expr: farblock_pool_offline == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Hosts are waiting for the volumes of pool {{ $labels.pool }}"
          description: "`farblockd pool list` says why it is offline."

      - alert: FarblockPoolNearlyFull
        expr: farblock_pool_used_bytes / farblock_pool_size_bytes > 0.8 or farblock_pool_metadata_used_ratio > 0.8
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} is running out of space, or of room for metadata"
          description: "Writes fail once it is full. Grow it, or delete snapshots or volumes."

      - alert: FarblockPoolFillingUp
        expr: >-
          predict_linear(farblock_pool_used_bytes[30m], 4 * 3600) > farblock_pool_size_bytes
          and farblock_pool_used_bytes / farblock_pool_size_bytes > 0.5
          or predict_linear(farblock_pool_metadata_used_ratio[30m], 4 * 3600) > 1
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "Pool {{ $labels.pool }} will be full within four hours"
          description: "Writes fail once it is full. Grow it, or delete snapshots or volumes."

      - alert: FarblockPoolNeedsAttention
        expr: farblock_pool_warnings > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} is nearly full, or has damaged metadata or records"
          description: "`farblockd pool list` says which."

      - alert: FarblockListenerOffline
        expr: farblock_listener_offline == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Hosts cannot reach {{ $labels.listener }}"
          description: "Its address, link or RDMA device is missing. `farblockd status` says which."

      - alert: FarblockNoActiveTarget
        expr: max by (subsystem, nsid) (farblock_namespace_active) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No target serves namespace {{ $labels.nsid }} of {{ $labels.subsystem }}"
          description: "On a replicated pair, `crm_mon -1` says why neither node is promoted."

      - alert: FarblockHostLockedOut
        expr: farblock_host_locked_out == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.host }} is locked out of {{ $labels.instance }}"
          description: "Its key file or its definition is missing or damaged. `farblockd status` says which."

      - alert: FarblockHostOnOldKey
        expr: sum by (instance, host) (farblock_host_old_key_controllers) > 0
        for: 1d
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.host }} still uses an old key at {{ $labels.instance }}"
          description: "Give the host its new key and let it reconnect, before you retire the old one."

      - alert: FarblockMediaErrors
        expr: increase(farblock_namespace_media_errors_total[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "I/O to namespace {{ $labels.nsid }} of {{ $labels.subsystem }} has failed"
          description: "Its drive is failing, or its file system is full. See the daemon's log and `dmesg`."

      - alert: FarblockReloadFailed
        expr: farblock_reload_failed == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "farblockd on {{ $labels.instance }} has refused its configuration"
          description: "The next start may fail too. `farblockd status` says why."

      # Latency includes waits for a cap, so exclude namespaces that are expected to reach theirs.
      - alert: FarblockHighLatency
        expr: histogram_quantile(0.99, rate(farblock_namespace_latency_seconds_bucket[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Namespace {{ $labels.nsid }} of {{ $labels.subsystem }} is slow to {{ $labels.op }}"
          description: "One command in 100 takes {{ $value | humanizeDuration }} or more. See `farblockd top`."

      - alert: FarblockDriveCriticalWarning
        expr: farblock_drive_critical_warning == 1
        labels: { severity: critical }
        annotations:
          summary: "Drive {{ $labels.serial }} on {{ $labels.instance }} warns of: {{ $labels.warning }}"
          description: "See `farblockd status`, which also lists the namespaces on {{ $labels.drive }}."

      - alert: FarblockDriveMediaErrors
        expr: increase(farblock_drive_media_errors_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.serial }} on {{ $labels.instance }} has new media errors"
          description: "Check the backups of its namespaces, and plan to replace it."

      - alert: FarblockDriveWorn
        expr: farblock_drive_wear_ratio >= 0.9
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.serial }} on {{ $labels.instance }} is near the end of its life"
          description: "{{ $value | humanizePercentage }} of it has been used. Plan to replace it."

      - alert: FarblockDriveUnreadable
        expr: farblock_drive_unreadable == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The health of drive {{ $labels.serial }} on {{ $labels.instance }} cannot be read"
          description: "`farblockd status` says why."
