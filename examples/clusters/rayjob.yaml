# Runs a job on four nodes with KubeRay. This manifest has not been run.
# Give the head and the workers an image that has Trimtab installed, and one shared ReadWriteMany volume.
# Over TCP, a large model's trainer spends most of its time on the network. So ask for RDMA, under the name that your
# cluster's device plugin gives it.
apiVersion: ray.io/v1
kind: RayJob
metadata: { name: trimtab }
spec:
  entrypoint: trimtab run /shared/job.toml --out /shared/runs/a --resume --set cluster.address=auto
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: { num-cpus: "0" }
      template:
        spec:
          containers:
            - { name: ray, image: YOUR_IMAGE, volumeMounts: [{ name: shared, mountPath: /shared }] }
          volumes: [{ name: shared, persistentVolumeClaim: { claimName: shared } }]
    workerGroupSpecs:
      - groupName: gpus
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        template:
          spec:
            containers:
              - name: ray
                image: YOUR_IMAGE
                resources: { limits: { nvidia.com/gpu: 8, cpu: 64, rdma/hca: 1 } }
                securityContext: { capabilities: { add: [IPC_LOCK] } }
                volumeMounts: [{ name: shared, mountPath: /shared }]
            volumes: [{ name: shared, persistentVolumeClaim: { claimName: shared } }]
