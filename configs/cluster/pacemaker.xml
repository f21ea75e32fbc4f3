<!-- Pacemaker's configuration for a replicated pair. docs/tasks/pair.md says how to load it. -->
<configuration>
  <crm_config>
    <cluster_property_set id="cib-bootstrap-options">
      <nvpair id="fencing" name="stonith-enabled" value="true"/>
      <!-- A node without quorum resets itself. The other waits twice SBD_WATCHDOG_TIMEOUT to be sure. -->
      <nvpair id="without-quorum" name="no-quorum-policy" value="suicide"/>
      <nvpair id="fencing-wait" name="stonith-watchdog-timeout" value="20s"/>
    </cluster_property_set>
  </crm_config>

  <resources>
    <clone id="db-drbd-clone">
      <meta_attributes id="db-drbd-clone-meta">
        <nvpair id="db-drbd-promotable" name="promotable" value="true"/>
        <nvpair id="db-drbd-notify" name="notify" value="true"/>
      </meta_attributes>
      <primitive id="db-drbd" class="ocf" provider="linbit" type="drbd">
        <instance_attributes id="db-drbd-parameters">
          <nvpair id="db-drbd-resource" name="drbd_resource" value="db"/>
        </instance_attributes>
        <operations>
          <op id="db-drbd-start" name="start" interval="0" timeout="240s"/>
          <op id="db-drbd-stop" name="stop" interval="0" timeout="100s"/>
          <!-- Promoting can run the fence-peer handler, so this timeout exceeds those in db.res. -->
          <op id="db-drbd-promote" name="promote" interval="0" timeout="150s"/>
          <op id="db-drbd-demote" name="demote" interval="0" timeout="90s"/>
          <op id="db-drbd-notify-op" name="notify" interval="0" timeout="90s"/>
          <op id="db-drbd-primary" name="monitor" role="Promoted" interval="29s" timeout="60s"/>
          <op id="db-drbd-secondary" name="monitor" role="Unpromoted" interval="31s" timeout="60s"/>
        </operations>
      </primitive>
    </clone>

    <clone id="db-target-clone">
      <meta_attributes id="db-target-clone-meta">
        <nvpair id="db-target-promotable" name="promotable" value="true"/>
        <!-- A node that fails three times cannot be active for the next ten minutes. -->
        <nvpair id="db-target-threshold" name="migration-threshold" value="3"/>
        <nvpair id="db-target-forget" name="failure-timeout" value="10min"/>
      </meta_attributes>
      <primitive id="db-target" class="ocf" provider="farblock" type="Target">
        <instance_attributes id="db-target-parameters">
          <nvpair id="db-target-nqn" name="nqn" value="nqn.2026-12.org.example:db"/>
        </instance_attributes>
        <operations>
          <op id="db-target-start" name="start" interval="0" timeout="30s"/>
          <op id="db-target-stop" name="stop" interval="0" timeout="60s"/>
          <op id="db-target-promote" name="promote" interval="0" timeout="60s"/>
          <op id="db-target-demote" name="demote" interval="0" timeout="60s"/>
          <op id="db-target-active" name="monitor" role="Promoted" interval="5s" timeout="30s"/>
          <op id="db-target-standby" name="monitor" role="Unpromoted" interval="10s" timeout="30s"/>
        </operations>
      </primitive>
    </clone>

    <clone id="reach-clone">
      <primitive id="reach" class="ocf" provider="pacemaker" type="ping">
        <instance_attributes id="reach-parameters">
          <!-- One or more addresses on the hosts' network, such as its switch's. -->
          <nvpair id="reach-addresses" name="host_list" value="192.0.2.3"/>
          <nvpair id="reach-timeout" name="timeout" value="1"/>
          <!-- Longer than the monitor interval, so that the role stays if both nodes lose the network. -->
          <nvpair id="reach-dampen" name="dampen" value="15s"/>
        </instance_attributes>
        <operations>
          <op id="reach-start" name="start" interval="0" timeout="60s"/>
          <op id="reach-monitor" name="monitor" interval="10s" timeout="60s"/>
        </operations>
      </primitive>
    </clone>
  </resources>

  <constraints>
    <rsc_colocation id="db-target-with-drbd" score="INFINITY"
                    rsc="db-target-clone" rsc-role="Promoted"
                    with-rsc="db-drbd-clone" with-rsc-role="Promoted"/>
    <rsc_order id="db-target-after-drbd" kind="Mandatory"
               first="db-drbd-clone" first-action="promote"
               then="db-target-clone" then-action="promote"/>
    <!-- The target follows DRBD's primary, so never promote DRBD on a node whose farblockd is down. -->
    <rsc_location id="db-drbd-needs-daemon" rsc="db-drbd-clone">
      <rule id="db-drbd-needs-daemon-rule" role="Promoted" score="-INFINITY">
        <expression id="db-drbd-needs-daemon-score" attribute="master-db-target" operation="not_defined"/>
      </rule>
    </rsc_location>
    <!-- Prefer a node whose pings are answered. If neither node's are, one still serves. -->
    <rsc_location id="db-drbd-near-hosts" rsc="db-drbd-clone">
      <rule id="db-drbd-near-hosts-rule" role="Promoted" score="-500">
        <expression id="db-drbd-near-hosts-count" attribute="pingd" operation="eq" value="0"/>
      </rule>
    </rsc_location>
  </constraints>
</configuration>
