"""The GraphQL operations that Travis sends to GitHub. Tests validate each against its schema."""

_PAGE_INFO = "pageInfo { hasNextPage endCursor }"
_COMMENT = "id url body authorAssociation viewerDidAuthor author { login __typename }"
_REVIEW_COMMENT = (
    f"{_COMMENT} isMinimized state diffHunk pullRequestReview {{ authorCanPushToRepository }}"
)
_CHECK = """
  __typename
  ... on CheckRun {
    name status conclusion startedAt detailsUrl title summary
    checkSuite { workflowRun { event workflow { name } } }
  }
  ... on StatusContext { context state description createdAt }
"""
# A page of threads includes this many comments of each. The rest need `LIST_REPLIES`.
_COMMENTS_PER_THREAD = 20

GET_REPOSITORY = """
query GetRepository($owner: String!, $name: String!) {
  repository(owner: $owner, name: $name) {
    id viewerPermission isArchived defaultBranchRef { name }
  }
}"""

GET_ISSUE = f"""
query GetIssue($owner: String!, $name: String!, $number: Int!, $cursor: String) {{
  repository(owner: $owner, name: $name) {{
    issue(number: $number) {{
      number url title body state
      comments(first: 100, after: $cursor) {{ {_PAGE_INFO} nodes {{ {_COMMENT} isMinimized }} }}
    }}
  }}
}}"""

FIND_PULL_REQUESTS = f"""
query FindPullRequests($owner: String!, $name: String!, $branch: String!, $cursor: String) {{
  repository(owner: $owner, name: $name) {{
    pullRequests(headRefName: $branch, first: 100, after: $cursor) {{
      {_PAGE_INFO} nodes {{ number url headRepository {{ id }} }}
    }}
  }}
}}"""

# One request for a typical poll. Each of the three connections has its own cursor.
GET_PULL_REQUEST = f"""
query GetPullRequest(
  $owner: String!, $name: String!, $number: Int!,
  $checks: String, $threads: String, $reviews: String
) {{
  repository(owner: $owner, name: $name) {{
    pullRequest(number: $number) {{
      id state body baseRefName headRefOid mergeable mergeCommit {{ oid }}
      commits(last: 1) {{ nodes {{ commit {{
        oid
        statusCheckRollup {{
          contexts(first: 100, after: $checks) {{ {_PAGE_INFO} nodes {{ {_CHECK} }} }}
        }}
      }} }} }}
      reviewThreads(first: 50, after: $threads) {{
        {_PAGE_INFO}
        nodes {{
          id isResolved path line originalLine
          comments(first: {_COMMENTS_PER_THREAD}) {{ {_PAGE_INFO} nodes {{ {_REVIEW_COMMENT} }} }}
        }}
      }}
      latestOpinionatedReviews(first: 100, after: $reviews) {{
        {_PAGE_INFO} nodes {{ {_COMMENT} isMinimized state authorCanPushToRepository }}
      }}
    }}
  }}
}}"""

LIST_REPLIES = f"""
query ListReplies($id: ID!, $cursor: String) {{
  node(id: $id) {{
    ... on PullRequestReviewThread {{
      comments(first: 100, after: $cursor) {{ {_PAGE_INFO} nodes {{ {_REVIEW_COMMENT} }} }}
    }}
    ... on PullRequest {{
      conversation: comments(first: 100, after: $cursor) {{ {_PAGE_INFO} nodes {{ {_COMMENT} }} }}
    }}
  }}
}}"""

CREATE_PULL_REQUEST = """
mutation CreatePullRequest($input: CreatePullRequestInput!) {
  createPullRequest(input: $input) { pullRequest { number url } }
}"""

UPDATE_BODY = """
mutation UpdateBody($id: ID!, $body: String!) {
  updatePullRequest(input: {pullRequestId: $id, body: $body}) { pullRequest { id } }
}"""

REPLY_TO_THREAD = """
mutation ReplyToThread($id: ID!, $body: String!) {
  addPullRequestReviewThreadReply(input: {pullRequestReviewThreadId: $id, body: $body}) {
    comment { id }
  }
}"""

ADD_COMMENT = """
mutation AddComment($id: ID!, $body: String!) {
  addComment(input: {subjectId: $id, body: $body}) { subject { id } }
}"""
