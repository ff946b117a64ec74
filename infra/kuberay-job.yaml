# One ingest on a Ray cluster that KubeRay creates and removes. Set the image (see Dockerfile) and the claim,
# a ReadWriteMany volume that holds the slides, the store and the model cache.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fs-ingest
spec:
  entrypoint: fs ingest /data/slides --store /data/store --device cuda --address auto
  shutdownAfterJobFinishes: true
  # Running again resumes.
  backoffLimit: 3
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: &image wsi-featurestore:latest
              env: &env
                - {name: HF_HOME, value: /data/huggingface}
              resources:
                limits: {cpu: 2, memory: 16Gi}
              volumeMounts: &mounts
                - {name: data, mountPath: /data}
          volumes: &volumes
            - name: data
              persistentVolumeClaim: {claimName: slides}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits: {cpu: 16, memory: 48Gi, nvidia.com/gpu: 1}
                volumeMounts: *mounts
            volumes: *volumes
