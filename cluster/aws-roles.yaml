# The two instance profiles that aws.yaml names, with the least that each node needs:
#
#   aws cloudformation deploy --template-file cluster/aws-roles.yaml --stack-name raypipe \
#       --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=YOUR_BUCKET
#
# It has never been deployed to AWS.
AWSTemplateFormatVersion: "2010-09-09"
Description: Roles for the head and the workers of a raypipe cluster

Parameters:
  Bucket:
    Type: String
    Description: The bucket that holds the videos and the output

Resources:
  NodePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          # Without this, S3 answers 403 for an absent file, and no output folder can be read.
          - Effect: Allow
            Action: ["s3:ListBucket"]
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}"}
          - Effect: Allow
            Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}/*"}
          - Effect: Allow
            Action: ["ecr:GetAuthorizationToken"]
            Resource: "*"
          - Effect: Allow
            Action: ["ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]
            Resource: {"Fn::Sub": "arn:aws:ecr:*:${AWS::AccountId}:repository/raypipe"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      ManagedPolicyArns: [{Ref: NodePolicy}]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      ManagedPolicyArns: [{Ref: NodePolicy}]
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["ec2:DescribeInstances", "ec2:RunInstances"]
                Resource: "*"
              - Effect: Allow
                Action: ["ec2:CreateTags"]
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              # The tag's value is the `cluster_name` of aws.yaml.
              - Effect: Allow
                Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
                Resource: "*"
                Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": raypipe}}
              # Starting a worker with a profile takes this, and Ray's default head role lacks it.
              - Effect: Allow
                Action: ["iam:PassRole"]
                Resource: {"Fn::GetAtt": [WorkerRole, Arn]}

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: raypipe-worker
      Roles: [{Ref: WorkerRole}]

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: raypipe-head
      Roles: [{Ref: HeadRole}]
